// Starts the console, and switches between its views.

import { find, say } from "./dom.js";
import { search } from "./gallery.js";
import { watch } from "./live.js";
import { loadModels, service } from "./models.js";
import { startTrials } from "./trials.js";

const RETRY_MS = 3000;
let leave = new AbortController();

function route() {
  leave.abort();
  leave = new AbortController();
  const [name, period] = location.hash.slice(1).split("/");
  const view = ["live", "history", "try"].includes(name) ? name : service.history ? "live" : "try";
  const possible = service.history || view === "try";
  find("#no-history").hidden = possible;
  for (const one of document.querySelectorAll("[data-view]")) one.hidden = !possible || one.id !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  if (possible && view === "live") watch(period ?? "shift", leave.signal);
  if (possible && view === "history") search();
}

async function connect() {
  for (;;) {
    try {
      return await loadModels();
    } catch (error) {
      say(error.message);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

addEventListener("hashchange", route);
find("#model").addEventListener("change", route);
const connected = connect();
startTrials(connected);
await connected;
route();
