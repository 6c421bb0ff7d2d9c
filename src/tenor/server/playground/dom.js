// Whatever comes from the server or the user reaches the page as text nodes, never as markup.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showStatus(message) {
  byId("status").textContent = message;
}

export function showError(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
}
