// Draws one part: its verdict, and its picture with the defects.

import { find, svg } from "./dom.js";

const MOST_LABELS = 5;

export function showVerdict(panel, part, about) {
  find(".banner", panel).dataset.verdict = part.verdict;
  find(".verdict", panel).textContent = part.verdict === "error" ? "not inspected" : part.verdict;
  find(".about", panel).textContent = about;
}

export const numbers = (part) =>
  part.reason ?? `Score ${part.score.toFixed(2)}, threshold ${part.threshold.toFixed(2)}`;

// Its coordinates are the frame's pixels.
export function drawPart(canvas, part, href, labelled = true) {
  const { width, height } = part.frame ?? { width: 1000, height: 1000 };
  const size = Math.max(width, height) / 30;
  const label = ({ box, kind }) =>
    svg("text", {
      x: Math.min(Math.max(box.x + box.width / 2, 3 * size), width - 3 * size),
      y: box.y > 2 * size ? box.y - size / 2 : Math.min(box.y + box.height + size * 1.2, height),
      "font-size": size,
      "stroke-width": size / 5,
      class: "label",
    }, kind);
  canvas.setAttribute("viewBox", `0 0 ${width} ${height}`);
  canvas.replaceChildren(
    href
      ? svg("image", { href, width, height })
      : svg("text", { x: width / 2, y: height / 2, "font-size": size * (labelled ? 1.2 : 2.5), class: "empty" }, "No picture"),
    ...part.regions.map(({ box }) => svg("rect", { ...box, class: "region" })),
    ...part.regions.slice(0, labelled ? MOST_LABELS : 0).filter(({ kind }) => kind).map(label),
  );
}
