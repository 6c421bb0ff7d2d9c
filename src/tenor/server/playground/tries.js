// A try is one request with its text: { request, retrieves, thought, pieces, ending }. Each has a card.
import { element } from "./dom.js";
import { appendTinted } from "./tokens.js";

export const textOf = ({ pieces }) => pieces.map(({ text }) => text).join("");
export const isWhole = ({ ending }) => ending === "stop" || ending === "length";

export function endingNote({ ending, request }) {
  const cut = `Cut off at ${request.standard.max_tokens} tokens. Raise Tokens for more.`;
  return { length: cut, stop: "", running: "" }[ending] ?? "Unfinished.";
}

/** Returns the card, and a function that shows whatever the try has gained since. */
export function tryCard(attempt, isSelected, onSelect) {
  const { title, standard, extra } = attempt.request;
  const radio = element("input", { type: "radio", name: "selected", checked: isSelected, onchange: onSelect });
  const penalty = extra.repetition_penalty ? `, repetition penalty ${extra.repetition_penalty}` : "";
  const pane = element("p", { className: "text" }, element("span", { className: "prompt" }, standard.prompt ?? ""));
  const thoughtText = element("p", { className: "hint" });
  const thought = element("details", { className: "thought" }, element("summary", {}, "Thought"), thoughtText);
  const note = element("p", { className: "hint ending" });
  const card = element("section", { className: "try" },
    element("h2", {}, element("label", {}, radio, " ", title)),
    element("p", { className: "hint" }, `Seed ${standard.seed}, temperature ${standard.temperature}${penalty}`),
    thought,
    pane,
    note);
  let shown = 0;
  function update() {
    thought.hidden = !attempt.thought;
    thoughtText.textContent = attempt.thought ?? "";
    for (const piece of attempt.pieces.slice(shown)) {
      if (piece.explanation) appendTinted(pane, piece, attempt.retrieves);
      else pane.append(piece.text);
    }
    shown = attempt.pieces.length;
    note.textContent = endingNote(attempt);
  }
  update();
  return { card, update };
}
