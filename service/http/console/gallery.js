// The history as pictures, with filters.

import { blob, json } from "./api.js";
import { dateAndTime, download, find, html, say, svg } from "./dom.js";
import { chosenModel, noteKinds, service } from "./models.js";
import { drawPart } from "./part.js";
import { mark, review } from "./viewer.js";

const THUMBNAIL = 320;
const [form, gallery, more] = ["#filters", "#gallery", "#more"].map((id) => find(id));
let shown = { records: [], urls: [] };

// Only cards that come into view ask for their picture.
const sight = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting)) {
    sight.unobserve(target);
    target.dispatchEvent(new Event("seen"));
  }
});

function filters() {
  const given = Object.fromEntries(new FormData(form));
  // A part is found wherever it is, with a picture or without.
  if ((given.part_id = given.part_id.trim())) return { part_id: given.part_id };
  for (const name of ["since", "until"]) given[name] &&= new Date(given[name]).toISOString();
  return { ...given, model: service.models.length > 1 ? chosenModel() : "" };
}

function caption(record) {
  return [
    html("span", { class: "tag", "data-verdict": record.verdict }, record.verdict),
    html("span", { class: "score" }, record.score?.toFixed(1) ?? ""),
    html("strong", {}, record.part_id ?? `Inspection ${record.id}`),
    html("span", {}, record.kind ?? record.code ?? ""),
    html("span", { class: "mark" }, record.review ? `✓ ${record.review.mark}` : ""),
    html("time", {}, dateAndTime(record.time)),
  ];
}

function card(record, list) {
  const [picture, words] = [svg("svg", { class: "picture" }), html("span", { class: "caption" }, ...caption(record))];
  async function seen() {
    const found = record.has_image && (await blob(`inspections/${record.id}/picture`, { side: THUMBNAIL }).catch(() => null));
    if (found) list.urls.push(URL.createObjectURL(found));
    drawPart(picture, record, found && list.urls.at(-1), false);
  }
  const button = html("button", { class: "card", seen, click: () => review(list, list.records.indexOf(record)) }, picture, words);
  record.changed = () => words.replaceChildren(...caption(record));
  list.records.push(record);
  noteKinds([record.kind]);
  sight.observe(button);
  return button;
}

function group(records, list) {
  const name = html("input", { list: "kinds", maxlength: 60, required: "", placeholder: "Kind", "aria-label": "Kind of this group" });
  const count = html("strong", {}, `${records.length} alike`);
  const markAll = (given) => report(async () => {
    // Pictures that were marked one by one keep their mark.
    for (const record of records.filter((one) => !one.review)) await mark(record, given);
    count.textContent = `${records.length} alike, all marked`;
  });
  function submit(event) {
    event.preventDefault();
    markAll({ mark: "bad", kind: name.value });
  }
  const allGood = html("button", { type: "button", click: () => markAll({ mark: "good" }) }, "All good");
  return html("div", { class: "group panel" },
    html("form", { class: "row", submit }, count, name, html("button", { class: "primary" }, "Name all"), allGood),
    html("div", { class: "cards" }, ...records.map((record) => card(record, list))),
  );
}

async function report(work) {
  try {
    await work();
    say("");
  } catch (error) {
    say(error.message);
  }
}

export function search() {
  const [query, cards] = [filters(), html("div", { class: "cards" })];
  shown.urls.forEach(URL.revokeObjectURL);
  sight.disconnect();
  const list = (shown = { records: [], urls: [], extend });
  let after, loading;

  async function nextPage() {
    const page = await json("inspections", { ...query, after });
    if (list !== shown) return;
    cards.append(...page.inspections.map((record) => card(record, list)));
    more.hidden = !(after = page.next);
  }

  async function extend() {
    if (after) await (loading ??= report(nextPage).finally(() => (loading = null)));
  }

  more.hidden = true;
  gallery.replaceChildren(cards);
  report(async () => {
    if (find("#grouped").checked && !query.part_id) {
      const { groups } = await json("inspections/groups", { ...query, model: chosenModel() });
      if (list === shown) gallery.replaceChildren(...groups.map((records) => group(records, list)));
    } else await nextPage();
    if (list === shown && !list.records.length) gallery.replaceChildren(html("p", { class: "panel" }, "No inspection matches."));
  });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
// A text field changes when it loses the focus. Searching then would swallow a click on a card.
form.addEventListener("change", ({ target }) => target.type !== "search" && search());
more.addEventListener("click", () => shown.extend());
find("#export").addEventListener("click", () =>
  report(async () => download(await blob("inspections", { ...filters(), format: "csv" }, { seconds: 3600 }), "inspections.csv")),
);
