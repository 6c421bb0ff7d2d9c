// Calling the server, and saying what went wrong in the page's own words.
import { byId } from "./dom.js";

const CUT_OFF = "The connection closed before the text was finished.";
const FIELD_NAMES = { max_tokens: "Tokens", temperature: "Temperature", repetition_penalty: "Repetition penalty" };

// The address that tenor serve prints holds the owner's key. It leaves the address bar, so a copied link has none.
function ownerKey() {
  const given = new URLSearchParams(location.hash.slice(1)).get("owner");
  if (given) {
    sessionStorage.setItem("tenor-owner-key", given);
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.getItem("tenor-owner-key");
}

// A header holds bytes, and fetch would refuse a character past Latin-1.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function baseModel() {
  const { data } = await (await call("v1/models")).json();
  return data[0];
}

/** Yields each piece of the text: { text, thought, explanation, finishReason }. */
export async function* stream(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unread = "";
  for (let part = await read(); !part.done; part = await read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      for (const { text, delta, explanation, finish_reason } of choices) {
        yield { text: text ?? delta.content, thought: delta?.reasoning, explanation, finishReason: finish_reason };
      }
    }
  }
  throw new Error(CUT_OFF);
}

export async function call(path, body, signal) {
  const [key, headers] = [byId("key").value.trim(), { "Content-Type": "application/json" }];
  if (key) headers.Authorization = `Bearer ${asHeader(key)}`;
  if (ownerKey()) headers["Tenor-Owner-Key"] = asHeader(ownerKey());
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached. Is tenor serve still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    throw new Error(keyFault(key));
  }
  if (response.status === 429) throw new Error("The server is busy with other requests. Try again in a moment.");
  const error = (await response.json().catch(() => null))?.error;
  throw new Error(error ? inPagesWords(error) : `The server answered with status ${response.status}.`);
}

function keyFault(key) {
  if (!key) return "This server needs an API key. Enter it above.";
  const [odd] = key.match(/[^ -~]/u) ?? [];
  if (odd) return `The API key is wrong. It has the character ${odd}, which may have been pasted with it.`;
  return "The API key is wrong. Enter it again.";
}

function inPagesWords({ message, param, code }) {
  if (code === "request_too_large") return `The text is too long to send. ${message}`;
  const named = message.replace(/max_tokens|temperature|repetition_penalty/g, (name) => FIELD_NAMES[name]);
  if (param !== "messages" || code !== "context_length_exceeded") return named;
  return `${named.replace("The prompt", "The conversation")} Clear starts a new one.`;
}
