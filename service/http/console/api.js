// Calls the service. A call that needs the key waits for it, and is then sent again.

import { find, say } from "./dom.js";

let key = "";
let newKey = Promise.withResolvers();

export const hasKey = () => key !== "";

// A header takes only bytes, and the service reads them as UTF-8.
const bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

async function send(url, { headers = {}, seconds = 120, ...options }) {
  if (key) headers = { ...headers, Authorization: `Bearer ${bytes(key)}` };
  try {
    return await fetch(url, { ...options, headers, signal: AbortSignal.timeout(1000 * seconds) });
  } catch {
    throw new Error("The service does not answer.");
  }
}

export async function call(path, query, options = {}) {
  for (;;) {
    const [tried, next] = [key, newKey.promise];
    const reply = await send(address(path, query), options);
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      const ours = await reply.json().then((body) => body.error.message).catch(() => null);
      throw new Error(ours ?? `The service cannot be reached: a proxy answered ${reply.status}.`);
    }
    if (tried === key) {
      say(key ? "That key is wrong." : "This service needs its key.");
      find("#access").hidden = false;
      find("#key").focus();
    }
    await next;
  }
}

export const json = async (...given) => (await call(...given)).json();
export const blob = async (...given) => (await call(...given)).blob();

find("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  key = find("#key").value.trim();
  find("#access").hidden = true;
  say("");
  newKey.resolve();
  newKey = Promise.withResolvers();
});
