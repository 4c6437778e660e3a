// The loaded models, the chosen one, and the names of kinds.

import { json } from "./api.js";
import { find, say } from "./dom.js";

const select = find("#model");
const kinds = new Set();
export const service = { models: [], history: false };
export const chosenModel = () => select.value;
export const knownKinds = () => [...kinds];

// A kind keeps its place, since that is its key in the review.
export function noteKinds(names) {
  const before = kinds.size;
  for (const name of names) if (name && name !== "unknown") kinds.add(name);
  if (kinds.size > before) find("#kinds").replaceChildren(...[...kinds].map((name) => new Option(name)));
}

export async function loadModels() {
  const reply = await json("models");
  const wanted = select.value || localStorage.getItem("model");
  service.models = reply.models.filter((model) => model.threshold !== null);
  service.history = reply.history;
  select.replaceChildren(...service.models.map(({ name }) => new Option(name, name, false, name === wanted)));
  noteModelKinds();
  say(service.models.length ? "" : "No inspection model is loaded.");
}

function noteModelKinds() {
  noteKinds(service.models.find(({ name }) => name === select.value)?.kinds ?? []);
}

select.addEventListener("change", () => {
  localStorage.setItem("model", select.value);
  kinds.clear();
  noteModelKinds();
});
