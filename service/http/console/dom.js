// Builds elements. Text always goes in as text, never as markup.

export const find = (selector, within = document) => within.querySelector(selector);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(find("svg").namespaceURI, tag), attributes, children);

export function say(message) {
  find("#status").textContent = message;
}

export function download(blob, name) {
  const url = URL.createObjectURL(blob);
  html("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

// The browser has the picture once it has loaded, so its address can go.
export async function show(image, blob) {
  const url = (image.src = URL.createObjectURL(blob));
  await image.decode().finally(() => URL.revokeObjectURL(url));
}

export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
export const dateAndTime = (time) =>
  `${new Date(time).toLocaleDateString([], { dateStyle: "medium" })}, ${clock(time)}`;
export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
