// Whatever comes from the server or the user reaches the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const WIDEST_STRENGTH = 2;
// A token that the steer made this many nats likelier gets the deepest tint.
const FULL_TINT = 3;

let model = "";
let running = null;
let freshSeed = randomSeed();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function randomSeed() {
  return Math.floor(Math.random() * 1e6);
}

function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
  if (message) byId("error").scrollIntoView({ block: "nearest" });
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
  }
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
}

function inWords(error) {
  return error instanceof TypeError ? "The server cannot be reached. Is tenor serve still running?" : error.message;
}

function slider(label, most, value) {
  const input = element("input", { type: "range", min: -most, max: most, step: 0.1, value, name: label });
  const shown = element("span", { ariaHidden: "true" }, value.toFixed(1));
  input.addEventListener("input", () => (shown.textContent = input.valueAsNumber.toFixed(1)));
  return element("label", { className: "slider" }, element("span", {}, label), input, shown);
}

async function loadControls() {
  showError("");
  try {
    const [base] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model = base.id;
    byId("chat").checked = base.chat;
    byId("chat-setting").hidden = !base.chat;
    const groups = base.controls.map(({ name, method, labels, max_strength }, index) => {
      const most = Math.min(WIDEST_STRENGTH, max_strength);
      const sliders = labels.map((label) => slider(label, most, index === 0 && label === labels.at(-1) ? 1 : 0));
      return element("fieldset", {}, element("legend", {}, `${name} (${method})`), ...sliders);
    });
    const none = element("p", { className: "hint" }, "There is nothing to steer with. Start the server with --control.");
    byId("controls").replaceChildren(...(groups.length ? groups : [none]));
    byId("key-form").hidden = true;
    byId("generate").disabled = false;
    showCode();
  } catch (error) {
    showError(inWords(error));
  }
}

function currentRequest() {
  const [text, isChat] = [byId("prompt").value, byId("chat").checked];
  const moved = [...byId("controls").querySelectorAll("input")].filter((input) => input.valueAsNumber);
  return {
    path: isChat ? "v1/chat/completions" : "v1/completions",
    standard: {
      model,
      ...(isChat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
      max_tokens: Number(byId("max-tokens").value),
      temperature: Number(byId("temperature").value),
      seed: byId("seed").value ? Number(byId("seed").value) : freshSeed,
    },
    extra: {
      steer: Object.fromEntries(moved.map((input) => [input.name, input.valueAsNumber])),
      repetition_penalty: Number(byId("penalty").value),
    },
  };
}

function showCode() {
  const { path, standard, extra } = currentRequest();
  const [isChat, hasKey] = ["messages" in standard, Boolean(byId("key").value)];
  const key = hasKey ? 'os.environ["TENOR_API_KEY"]' : '"unused"';
  byId("python").textContent = [
    ...(hasKey ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url="${new URL("v1", location.href)}", api_key=${key})`,
    `reply = client.${isChat ? "chat." : ""}completions.create(`,
    ...Object.entries({ ...standard, extra_body: extra }).map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    `print(reply.choices[0].${isChat ? "message.content" : "text"})`,
  ].join("\n");
  byId("curl").textContent = [
    `curl '${new URL(path, location.href)}'`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $TENOR_API_KEY"'] : []),
    `-d '${JSON.stringify({ ...standard, ...extra }).replaceAll("'", "'\\''")}'`,
  ].join(" \\\n  ");
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw new Error("The connection closed before the text was finished.");
}

function showDetail(tokens) {
  const percent = (probability) => `${(100 * probability).toPrecision(2)}%`;
  const lines = tokens.flatMap(({ token, base_probability, steered_probability, strengths, sources = [] }) => [
    element("p", {}, element("b", {}, JSON.stringify(token)), `: ${percent(base_probability)} in the base model, `,
      `${percent(steered_probability)} steered.`,
      ...Object.entries(strengths).map(([label, strength]) => ` Strength toward ${label}: ${strength.toFixed(2)}.`)),
    ...sources.map(({ effect, word, before, after }) =>
      element("p", { className: "source" }, `From the corpus, ${effect} ${JSON.stringify(word.trim())}: `,
        element("q", {}, before, element("b", {}, " ▸ "), after))),
  ]);
  byId("detail").replaceChildren(...lines);
}

function tinted(text, tokens) {
  const log = (probability) => Math.log(Math.max(probability, 1e-30));
  const gain = tokens.reduce((sum, own) => sum + log(own.steered_probability) - log(own.base_probability), 0);
  // One stop for the Tab key, however long the text. The arrow keys move within it.
  const tabIndex = byId("steered").querySelector(".token") ? -1 : 0;
  const span = element("span", { className: `token ${gain < -0.01 ? "lowered" : "raised"}`, tabIndex }, text);
  span.style.setProperty("--tint", (0.6 * Math.min(1, Math.abs(gain) / FULL_TINT)).toFixed(3));
  for (const kind of ["focus", "pointerenter"]) span.addEventListener(kind, () => showDetail(tokens));
  return span;
}

async function streamInto(pane, path, body, signal) {
  pane.replaceChildren(element("span", { className: "prompt" }, body.prompt ?? ""));
  for await (const { text, delta, explanation } of choices(await call(path, { ...body, stream: true }, signal))) {
    const piece = text ?? delta.content;
    if (piece) pane.append(explanation ? tinted(piece, explanation) : piece);
  }
}

async function generate() {
  running?.abort();
  const own = (running = new AbortController());
  freshSeed = randomSeed();
  const { path, standard, extra } = currentRequest();
  showCode();
  showError("");
  showDetail([]);
  byId("stop").disabled = false;
  byId("status").textContent = "Generating…";
  let outcome = `Done, with seed ${standard.seed} on both sides.`;
  try {
    await Promise.all([
      streamInto(byId("base"), path, { ...standard, ...extra, steer: {} }, own.signal),
      streamInto(byId("steered"), path, { ...standard, ...extra, explain: true }, own.signal),
    ]);
  } catch (error) {
    outcome = "Stopped.";
    if (!own.signal.aborted) showError(inWords(error));
    own.abort();
  }
  if (running === own) {
    byId("stop").disabled = true;
    byId("status").textContent = outcome;
  }
}

for (const [form, action] of [["request", generate], ["key-form", loadControls]]) {
  byId(form).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
byId("request").addEventListener("input", showCode);
byId("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("generate").click();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("steered").addEventListener("keydown", ({ key, target }) => {
  const next = { ArrowRight: target.nextElementSibling, ArrowLeft: target.previousElementSibling }[key];
  if (next?.matches(".token")) {
    [target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  }
});
loadControls();
