// A request as Python and as curl.
import { byId, showStatus } from "./dom.js";

export function showSnippets({ path, standard, extra }) {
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

export async function copySnippet(id) {
  try {
    await navigator.clipboard.writeText(byId(id).textContent);
    showStatus("Copied.");
  } catch {
    // Over plain HTTP, a page from another machine may not use the clipboard.
    getSelection().selectAllChildren(byId(id));
    showStatus("The code is selected. Press Ctrl+C to copy it.");
  }
}
