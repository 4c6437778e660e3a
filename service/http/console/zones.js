// Zones are strokes on a part's picture. Saved, they are the mask that `gyroscan rules` takes.

import { find, svg } from "./dom.js";

const MOST_SIDE = 2048;

// Returns the function that adds a point to the stroke.
export function startStroke(canvas, frame, start) {
  const width = (find("#brush").value / 100) * Math.max(frame.width, frame.height);
  const stroke = svg("path", { d: `M${start}`, class: "zone", "stroke-width": width });
  canvas.append(stroke);
  return (point) => stroke.setAttribute("d", `${stroke.getAttribute("d")}L${point}`);
}

export function zonesMask(canvas, { width, height }) {
  const scale = Math.min(1, MOST_SIDE / Math.max(width, height));
  const mask = new OffscreenCanvas(Math.round(scale * width), Math.round(scale * height));
  const pen = Object.assign(mask.getContext("2d"), { strokeStyle: "white", lineCap: "round", lineJoin: "round" });
  pen.fillRect(0, 0, mask.width, mask.height);
  pen.scale(scale, scale);
  for (const stroke of canvas.querySelectorAll(".zone")) {
    pen.lineWidth = stroke.getAttribute("stroke-width");
    pen.stroke(new Path2D(stroke.getAttribute("d")));
  }
  return mask.convertToBlob();
}
