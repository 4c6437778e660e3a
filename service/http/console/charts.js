// The charts of the live view. Each is drawn in the screen's pixels, so text keeps its size.

import { clock, dateAndTime, svg } from "./dom.js";

const LEFT = 40, BOTTOM = 22, TOP = 10, MOST_KINDS = 6;
const text = (x, y, content, kind = "") => svg("text", { x, y, class: kind }, content);
const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);
const shortened = (name, most) => (name.length > most ? `${name.slice(0, most - 1)}…` : name);

function draw(chart, items, whenEmpty, marks) {
  const { width, height } = chart.getBoundingClientRect();
  chart.replaceChildren(...(items.length ? marks(width, height) : [text(width / 2, height / 2, whenEmpty, "empty")]));
}

function timeAxis(first, last, width, height) {
  const label = last - first > 20 * 3600e3 ? dateAndTime : clock;
  return [text(LEFT, height - 4, label(first)), text(width, height - 4, label(last), "end")];
}

export function drawScores(chart, records) {
  const parts = records.filter(({ verdict }) => verdict === "pass" || verdict === "reject").toReversed();
  draw(chart, parts, "No scores yet", (width, height) => {
    const [first, last] = [parts[0], parts.at(-1)].map(({ time }) => Date.parse(time));
    const values = parts.flatMap(({ score, threshold }) => [score, threshold]);
    const [low, high] = [Math.min(0, ...values), Math.max(...values) * 1.2 + 1];
    // One gross defect must not flatten the good parts, so the axis is compressed far from 0.
    const squeezed = (value) => Math.asinh(value / 3);
    const y = (value) => scale(squeezed(low), squeezed(high), height - BOTTOM - 4, TOP)(squeezed(value));
    const x = ({ time }) => scale(first, last, LEFT + 6, width - 6)(Date.parse(time));
    const steps = parts.map((part) => `H${x(part)}V${y(part.threshold)}`).join("");
    return [
      ...[0, 3, 10, 30, 100, 300, 1000].filter((tick) => tick <= high).flatMap((tick) => [
        line(LEFT, y(tick), width, y(tick), "grid"),
        text(LEFT - 8, y(tick) + 4, tick, "end"),
      ]),
      svg("path", { d: `M${LEFT} ${y(parts[0].threshold)}${steps}H${width}`, class: "limit" }),
      ...parts.map((part) => svg("circle", { cx: x(part), cy: y(part.score), r: part.verdict === "pass" ? 2.5 : 4, "data-verdict": part.verdict })),
      text(LEFT + 4, y(parts[0].threshold) - 6, `threshold ${parts.at(-1).threshold.toFixed(2)}`, "limit-name"),
      ...timeAxis(first, last, width, height),
    ];
  });
}

export function drawFlow(chart, { intervals, minutes }) {
  draw(chart, intervals, "No parts in this period", (width, height) => {
    const total = ({ counts }) => Object.values(counts).reduce((sum, count) => sum + count);
    const [first, step] = [Date.parse(intervals[0].start), minutes * 60e3];
    const last = Math.max(Date.parse(intervals.at(-1).start) + step, first + 15 * step);
    const most = Math.max(...intervals.map(total));
    const [x, y] = [scale(first, last, LEFT, width), scale(0, most, height - BOTTOM, TOP)];
    const bars = intervals.flatMap(({ start, counts }) => {
      let below = 0;
      return ["reject", "uninspectable", "error", "pass"].map((verdict) => svg("rect", {
        x: x(Date.parse(start)),
        width: Math.min(40, Math.max(1, x(first + step) - LEFT - 2)),
        y: y((below += counts[verdict])),
        height: y(0) - y(counts[verdict]),
        "data-verdict": verdict,
      }));
    });
    return [line(LEFT, y(0), width, y(0), "grid"), text(LEFT - 8, TOP + 4, most, "end"), ...bars, ...timeAxis(first, last, width, height)];
  });
}

export function drawPareto(chart, kinds) {
  const sum = (some) => some.reduce((total, { count }) => total + count, 0);
  const rest = kinds.length > MOST_KINDS ? [{ kind: "others", count: sum(kinds.slice(MOST_KINDS - 1)) }] : [];
  const bars = [...kinds.slice(0, MOST_KINDS - rest.length), ...rest];
  draw(chart, bars, "No rejects", (width, height) => {
    const step = (width - LEFT) / bars.length;
    const [x, y] = [(n) => (n + 0.5) * step, scale(0, sum(bars), height - BOTTOM, TOP + 8)];
    const points = bars.map((_, n) => [x(n), y(sum(bars.slice(0, n + 1)))]);
    const thick = Math.min(64, 0.7 * step);
    return [
      ...[0, 0.5, 1].flatMap((share) => [
        line(0, y(share * sum(bars)), width - LEFT, y(share * sum(bars)), "grid"),
        text(width, y(share * sum(bars)) + 4, `${100 * share}%`, "end"),
      ]),
      ...bars.map(({ count }, n) => svg("rect", { x: x(n) - thick / 2, width: thick, y: y(count), height: y(0) - y(count), class: "bar" })),
      svg("polyline", { points: points.join(" "), class: "sum" }),
      ...points.map(([cx, cy]) => svg("circle", { cx, cy, r: 3, class: "sum" })),
      ...bars.flatMap(({ kind, count }, n) => [
        text(x(n), y(count) - 7, count, "middle value"),
        text(x(n), height - 4, shortened(kind ?? "unnamed", Math.max(4, Math.floor(step / 7))), "middle kind"),
      ]),
    ];
  });
}

// The picture is turned and cut as the model did it, so that the places lie on the part.
export function drawPlaces(chart, places, backdrop) {
  if (!backdrop) return chart.replaceChildren();
  const { width, height, view: [x, y, across, down, angle] } = backdrop.frame;
  const transform = `translate(${across / 2} ${down / 2}) rotate(${-angle}) translate(${-x} ${-y})`;
  const within = (share) => Math.min(1, Math.max(0, share));
  const dot = ([u, v]) => svg("circle", { cx: within(u) * across, cy: within(v) * down, r: Math.max(across, down) / 40, class: "place" });
  chart.setAttribute("viewBox", `0 0 ${across} ${down}`);
  chart.replaceChildren(
    svg("svg", { width: across, height: down }, svg("image", { href: backdrop.href, width, height, transform })),
    ...places.map(dot),
  );
}

export function drawDrift(chart, strengths) {
  const causes = Object.entries(strengths);
  draw(chart, causes, "No parts yet", (width, height) => {
    const [x, step] = [scale(0, 2, 70, width), (height - BOTTOM) / causes.length];
    return [
      ...causes.flatMap(([cause, strength], n) => {
        const bar = { x: x(0), y: (n + 0.5) * step - 5, height: 10, rx: 5 };
        return [
          text(0, bar.y + 9, cause),
          svg("rect", { ...bar, width: x(2) - x(0), class: "track" }),
          svg("rect", { ...bar, width: x(Math.min(2, strength)) - x(0), class: strength > 1 ? "over" : "bar" }),
        ];
      }),
      line(x(1), 0, x(1), height - BOTTOM, "limit"),
      text(x(1), height - 4, "limit", "middle"),
    ];
  });
}
