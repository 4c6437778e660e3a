// One record, large: mark it, say where its defect is, or paint zones on it.

import { blob, json } from "./api.js";
import { dateAndTime, download, find, html, svg } from "./dom.js";
import { knownKinds, noteKinds } from "./models.js";
import { drawPart, numbers, showVerdict } from "./part.js";
import { startStroke, zonesMask } from "./zones.js";

const LEAST_DRAG = 4; // Pixels of the screen. Less is a tap.
const dialog = find("#viewer");
const [canvas, note] = [find(".picture", dialog), find(".note", dialog)];
let list, index, box, url, busy, painting;
const record = () => list.records[index];
const imageName = () => `inspection-${record().id}.img`;

export async function mark(one, given) {
  const options = given ? { method: "PUT", body: JSON.stringify(given) } : { method: "DELETE" };
  Object.assign(one, await json(`inspections/${one.id}/review`, {}, options));
  noteKinds([one.kind]);
  one.changed();
}

// One step at a time, so that a key never marks a picture that was not yet shown.
async function step(work) {
  if (busy) return;
  dialog.ariaBusy = busy = true;
  note.textContent = "";
  try {
    await work();
  } catch (error) {
    note.textContent = error.message;
  }
  dialog.ariaBusy = busy = false;
}

function drawBox() {
  find(".drawn", canvas)?.remove();
  if (box) canvas.append(svg("rect", { ...box, class: "drawn" }));
}

function describe(one) {
  const facts = {
    Part: one.part_id,
    Lot: one.lot,
    Time: dateAndTime(one.time),
    Result: numbers(one),
    Model: one.model && `${one.model.name}:${one.model.version}`,
    Mark: one.review && [one.review.mark, one.review.kind].filter(Boolean).join(", "),
    Inspection: one.id,
  };
  const rows = Object.entries(facts).filter(([, value]) => value);
  showVerdict(dialog, one, one.kind ?? "");
  find("#details").replaceChildren(...rows.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
  find("#position").textContent = `${index + 1} of ${list.records.length}`;
  find("#kind-keys").replaceChildren(...knownKinds().map((kind, n) =>
    html("button", { click: () => markAndGo("bad", kind) }, ...(n < 9 ? [html("kbd", {}, n + 1)] : []), ` ${kind}`),
  ));
}

async function open(wanted) {
  if (wanted >= list.records.length) await list.extend();
  if (!list.records[wanted]) {
    describe(record());
    throw new Error(`That was the ${wanted < 0 ? "first" : "last"} one.`);
  }
  const one = list.records[wanted];
  const picture = one.has_image && (await blob(`inspections/${one.id}/picture`).catch((error) => void (note.textContent = error.message)));
  URL.revokeObjectURL(url);
  [index, box, url] = [wanted, one.review?.box, picture && URL.createObjectURL(picture)];
  drawPart(canvas, one, url);
  describe(one);
  setPainting(false);
  find("#paint").disabled = !(picture && one.frame);
  find("#save-image").disabled = !one.has_image;
  drawBox();
  dialog.focus();
}

export function review(records, wanted) {
  list = records;
  canvas.replaceChildren();
  dialog.showModal();
  step(() => open(wanted));
}

const markAndGo = (verdict, kind) => step(async () => {
  const bad = { mark: "bad", kind: kind ?? record().review?.kind, box };
  await mark(record(), verdict === "bad" ? bad : verdict && { mark: verdict });
  await open(verdict ? index + 1 : index);
});

function setPainting(on) {
  find("#paint").ariaPressed = find("#marking").hidden = painting = on;
  find("#painting").hidden = !on;
  canvas.classList.toggle("painting", on);
  find("#painting code").textContent = `gyroscan rules ${record().model?.name} --ignore zones.png --painted-on ${imageName()}`;
}

function inFrame({ clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(canvas.getScreenCTM().inverse());
  const { width, height } = record().frame;
  return [Math.round(Math.min(width, Math.max(0, x))), Math.round(Math.min(height, Math.max(0, y)))];
}

function startBox(down) {
  const [left, top] = inFrame(down);
  return ([x, y], event) => {
    const dragged = Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) >= LEAST_DRAG;
    const [width, height] = [Math.abs(x - left), Math.abs(y - top)];
    box = dragged && width && height ? { x: Math.min(x, left), y: Math.min(y, top), width, height } : null;
    drawBox();
  };
}

canvas.addEventListener("pointerdown", (down) => {
  if (busy || !down.isPrimary || !url || !record().frame) return;
  const extend = painting ? startStroke(canvas, record().frame, inFrame(down)) : startBox(down);
  const move = (event) => extend(inFrame(event), event);
  canvas.setPointerCapture(down.pointerId);
  canvas.addEventListener("pointermove", move);
  canvas.addEventListener("lostpointercapture", () => canvas.removeEventListener("pointermove", move), { once: true });
  move(down);
});

const actions = {
  previous: () => step(() => open(index - 1)),
  next: () => step(() => open(index + 1)),
  good: () => markAndGo("good"),
  bad: () => markAndGo("bad"),
  unmark: () => markAndGo(null),
  close: () => dialog.close(),
  paint: () => setPainting(!painting),
  undo: () => [...canvas.querySelectorAll(".zone")].at(-1)?.remove(),
  "save-zones": () => step(async () => download(await zonesMask(canvas, record().frame), "zones.png")),
  "save-image": () => step(async () => download(await blob(`inspections/${record().id}/image`, { as_file: true }), imageName())),
};
for (const [id, action] of Object.entries(actions)) find(`#${id}`).addEventListener("click", action);

dialog.addEventListener("keydown", (event) => {
  if (painting || event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const marks = event.repeat ? {} : { g: "good", b: "bad", u: "unmark" }; // A held key marks once.
  const kind = !event.repeat && knownKinds()[Number(key) - 1];
  if (kind) markAndGo("bad", kind);
  else actions[{ arrowleft: "previous", arrowright: "next", ...marks }[key]]?.();
});

find("#new-kind").addEventListener("submit", (event) => {
  event.preventDefault();
  markAndGo("bad", find("input", event.target).value);
  event.target.reset();
});
