// What the script has logged, against the number of labels that it trained on.
import { element, rounded } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [64, 500, 12, 260];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Round ticks that enclose the values, and the place of a value between `from` and `to`.
function axis(values, from, to, leastStep) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const rough = (high - low || Math.abs(high) || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(leastStep, power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.999));
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  const ticks = Array.from({ length: count + 1 }, (_, at) => (first + at) * step);
  return { ticks, place: (value) => from + ((to - from) * (value / step - first)) / count };
}

export function chart([name, points]) {
  const x = axis(points.map(([labels]) => labels), LEFT, RIGHT, 1);
  const y = axis(points.map(([, value]) => value), BOTTOM, TOP, 0);
  const text = (left, top, anchor, words) => shape("text", { x: left, y: top, "text-anchor": anchor }, words);
  const wording = ([labels, value]) => `${rounded(value)} with ${labels} labels`;
  const drawing = shape(
    "svg",
    { viewBox: "0 0 520 304", role: "img" },
    ...y.ticks.map((tick) => shape("line", { x1: LEFT, x2: RIGHT, y1: y.place(tick), y2: y.place(tick) })),
    ...y.ticks.map((tick) => text(LEFT - 8, y.place(tick) + 4, "end", rounded(tick, 8))),
    ...x.ticks.map((tick) => text(x.place(tick), BOTTOM + 18, "middle", rounded(tick, 8))),
    text((LEFT + RIGHT) / 2, BOTTOM + 38, "middle", "labels for training"),
    shape("polyline", { points: points.map(([labels, value]) => [x.place(labels), y.place(value)]).join(" ") }),
    ...points.map((each) => shape("circle", { cx: x.place(each[0]), cy: y.place(each[1]), r: 4 }, shape("title", {}, wording(each)))),
  );
  return element("figure", {}, element("figcaption", {}, `${name}: ${wording(points.at(-1))}`), drawing);
}
