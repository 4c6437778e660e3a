// The view for the screen beside the line.

import { json } from "./api.js";
import { drawDrift, drawFlow, drawPareto, drawPlaces, drawScores } from "./charts.js";
import { dateAndTime, find, say } from "./dom.js";
import { chosenModel } from "./models.js";
import { drawPart, numbers, showVerdict } from "./part.js";

const LAST_MS = 500, SHIFT_MS = 3000, SCORES = 150, HOUR = 3600e3;
const SOON = { seconds: 5 };
const shifts = find("#shifts");
const failing = new Set();

function shiftStart(now) {
  const starts = [...shifts.value.matchAll(/(\d+):(\d+)/g)].map(([, hours, minutes]) => {
    const start = new Date(now);
    start.setHours(hours, minutes, 0, 0);
    return start > now ? start.setDate(start.getDate() - 1) : +start;
  });
  return starts.length ? Math.max(...starts) : now - 8 * HOUR;
}

// While the service is away, the view turns grey. An old "pass" must not look like a new one.
async function repeat(step, milliseconds, signal) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await step();
      if (failing.delete(step.name) && !failing.size) say("");
    } catch (error) {
      if (signal.aborted) return;
      failing.add(step.name);
      say(error.message);
    }
    find("#live").classList.toggle("stale", failing.size > 0);
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

function showCounts(counts) {
  const other = counts.uninspectable + counts.error;
  const all = counts.pass + counts.reject + other;
  const rate = all ? `${((100 * counts.reject) / all).toFixed(1)}%` : "–";
  for (const [name, value] of Object.entries({ all, pass: counts.pass, reject: counts.reject, other, rate })) {
    find(`[data-count=${name}]`).textContent = value.toLocaleString();
  }
}

export function watch(period, signal) {
  const [model, panel] = [chosenModel(), find("#last")];
  let shown, backdrop, places = [];
  find("#period").value = period;

  async function last() {
    const { latest } = await json("inspections/latest", { model }, SOON);
    signal.throwIfAborted();
    drawDrift(find("#drift"), latest?.drift ?? {});
    const measured = Object.values(latest?.drift ?? {}).some(Boolean);
    find("#cause").textContent = latest?.drift_cause ?? (measured ? "none" : "after 100 parts");
    find("#cause").dataset.verdict = latest?.drift_cause ? "error" : measured ? "pass" : "";
    if (!latest) {
      showVerdict(panel, { verdict: "no parts yet" }, "");
      find(".picture", panel).replaceChildren();
      find(".facts", panel).replaceChildren();
    } else if (latest.part.time !== shown) {
      const { part, picture } = latest;
      const href = picture && `data:image/jpeg;base64,${picture}`;
      shown = part.time;
      showVerdict(panel, part, [part.kind, part.part_id].filter(Boolean).join(" · "));
      drawPart(find(".picture", panel), part, href);
      find(".facts", panel).textContent = [dateAndTime(part.time), part.lot && `lot ${part.lot}`, numbers(part)].filter(Boolean).join(" · ");
      if (href && !part.reason && backdrop?.verdict !== "pass") backdrop = { ...part, href };
      drawPlaces(find("#places"), places, backdrop);
    }
  }

  async function shift() {
    const since = new Date(Number(period) ? Date.now() - period * HOUR : shiftStart(new Date())).toISOString();
    const summary = await json("inspections/summary", { model, since });
    const { inspections } = await json("inspections", { model, limit: SCORES });
    signal.throwIfAborted();
    showCounts(summary.counts);
    drawFlow(find("#flow"), summary);
    drawScores(find("#scores"), inspections);
    drawPareto(find("#pareto"), summary.kinds);
    drawPlaces(find("#places"), (places = summary.places), backdrop);
  }

  repeat(last, LAST_MS, signal);
  repeat(shift, SHIFT_MS, signal);
}

shifts.value = localStorage.getItem("shifts") ?? shifts.value;
shifts.addEventListener("change", () => shifts.reportValidity() && localStorage.setItem("shifts", shifts.value));
find("#period").addEventListener("change", ({ target }) => (location.hash = `live/${target.value}`));
