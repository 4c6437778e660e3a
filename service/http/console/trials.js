// Inspects files that are dropped on the page.

import { address, blob, hasKey, json } from "./api.js";
import { find, html, quoted, say, show } from "./dom.js";
import { chosenModel } from "./models.js";
import { numbers } from "./part.js";

const OPENED = 3; // Of a larger drop, the pictures are fetched only when a card is opened.
const SHOWN_REGIONS = 10;
const IMAGE = /^[^.].*\.(jpe?g|jfif|png|bmp|tiff?|p[bgpn]m|webp)$/i;
const results = find("#results");
let queue, filter = "all";

const post = (file) => ({ method: "POST", body: file, headers: { "X-Lot": "console" } });

function curl(file, model) {
  const key = hasKey() ? ' -H "Authorization: Bearer $GYROSCAN_API_KEY"' : "";
  const url = new URL(address("score", { model }), location).href;
  return `curl${key} --data-binary ${quoted(`@${file.name}`)} ${quoted(url)}`;
}

function showTally() {
  const cards = [...results.children];
  const groups = { all: cards, ...Object.groupBy(cards, (card) => find(".verdict", card).textContent) };
  if (!groups[filter]) filter = "all";
  for (const card of cards) card.hidden = filter !== "all" && find(".verdict", card).textContent !== filter;
  find("#tally").replaceChildren(...Object.keys(groups).sort().map((name) => {
    const click = () => ((filter = name), showTally());
    return html("button", { "aria-pressed": name === filter, click }, `${groups[name].length} ${name === "all" ? "in all" : name}`);
  }));
}

function showRegions(card, regions) {
  find("table", card).hidden = !regions.length;
  regions.slice(0, SHOWN_REGIONS).forEach(({ box, area, peak, mm, kind }, index) => {
    const size = mm ? `${mm.width.toFixed(2)} × ${mm.height.toFixed(2)} mm` : `${box.width} × ${box.height} px`;
    const surface = mm ? `${mm.area.toFixed(2)} mm²` : `${area} px`;
    const cells = [`${index + 1} of ${regions.length}`, kind ?? "", `${box.x}, ${box.y}`, size, surface, peak.toFixed(1)];
    find("tbody", card).append(html("tr", {}, ...cells.map((cell) => html("td", {}, cell))));
  });
}

async function showPictures(card, file, { name, version }) {
  if (!card.open || !find(".pictures", card).hidden) return;
  try {
    for (const format of ["overlay", "heatmap"]) {
      // By version, so that the pictures belong to this verdict.
      const picture = await blob("mask", { model: `${name}:${version}`, format }, post(file));
      for (const image of card.querySelectorAll(`.${format}`)) await show(image, picture);
    }
    find(".pictures", card).hidden = false;
    find(".note", card).textContent = "";
  } catch (error) {
    find(".note", card).textContent = `There are no pictures. ${error.message}`;
  }
}

function showOutcome(card, verdict, summary) {
  find(".verdict", card).dataset.verdict = verdict;
  find(".verdict", card).textContent = verdict === "error" ? "not inspected" : verdict;
  find(".summary", card).textContent = summary;
}

async function inspect(card, file, model) {
  find("code", card).textContent = curl(file, model);
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("The browser cannot read this file.");
  });
  const reply = await json("score", { model }, post(file));
  const chance = reply.reason ? "" : `, p-value ${reply.p_value.toPrecision(2)}`;
  showOutcome(card, reply.verdict, `${numbers(reply)}${chance}. Model ${reply.model.name}:${reply.model.version}.`);
  if (reply.reason) return;
  showRegions(card, reply.regions);
  card.addEventListener("toggle", () => showPictures(card, file, reply.model));
  await showPictures(card, file, reply.model);
}

function add(files) {
  const model = chosenModel();
  location.hash = "try";
  for (const file of files) {
    const card = find("#result").content.firstElementChild.cloneNode(true);
    find(".name", card).textContent = file.name;
    card.open = files.length <= OPENED;
    results.prepend(card);
    // One at a time, since the line may be using the same service.
    queue = queue
      .then(() => inspect(card, file, model || chosenModel()))
      .catch((error) => showOutcome(card, "error", error.message))
      .then(showTally);
  }
  showTally();
}

async function imagesIn(entry) {
  if (entry.isFile) return IMAGE.test(entry.name) ? [await new Promise((...settle) => entry.file(...settle))] : [];
  const [reader, files] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...settle) => reader.readEntries(...settle))).length; ) {
    for (const inner of some) files.push(...(await imagesIn(inner)));
  }
  return files.sort((a, b) => a.name.localeCompare(b.name));
}

async function dropped(items) {
  const lists = [...items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? imagesIn(entry) : [item.getAsFile()];
  });
  const files = await Promise.all(lists).then((all) => all.flat(), () => null);
  if (files?.length) add(files);
  else say(files ? "That holds no images." : "The browser cannot read that folder.");
}

// Files that come before `ready` wait for it.
export function startTrials(ready) {
  queue = ready;
  find("#files").addEventListener("change", ({ target }) => {
    add([...target.files]);
    target.value = "";
  });
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    event.preventDefault();
    dropped(event.dataTransfer.items);
  });
}
