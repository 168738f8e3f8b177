"use strict";
// Everything from the run enters the page through `append`, as text nodes. Nothing is ever parsed as HTML.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = [1, 2, 3, 4, 5, 6, 7, 8].map((number) => `var(--series-${number})`);

const builder = (namespace) => (tag, attributes, ...children) => {
  const element = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(3).filter((child) => child || child === 0));
  return element;
};
const [h, svg] = ["1999/xhtml", "2000/svg"].map(builder);
const text = (written) => h("span", { class: "text" }, written);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const short = (value) => Number(value.toPrecision(3))[value && Math.abs(value) < 1e-3 ? "toExponential" : "toString"]();
const valueOf = (score) => score.reward ?? score.accuracy ?? score.judge_score;
const describe = (score) => (score.n === 0 ? "no score" : figure(score)) + (score.unscored ? `, with ${score.unscored} unscored` : "");
function figure(score) {
  if ("reward" in score) return `mean reward ${short(score.reward)}${score.low < score.high ? ` (${short(score.low)} to ${short(score.high)})` : ""}`;
  if ("accuracy" in score) return `${percent(score.accuracy)} (${(100 * score.low).toFixed(1)} to ${(100 * score.high).toFixed(1)})`;
  return `judge's score ${short(score.judge_score)}, not an accuracy`;
}
const compact = (value) => value.toLocaleString("en", { notation: "compact" });
const points = (share) => `${short(100 * share)}%`;
const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);
const row = (cell, values, attributes = {}) => h("tr", attributes, values.map((value) => h(cell, {}, value)));

function ticks(low, high, whole) {
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// Each series is {name, points}, and each point {x, y}, with `low` and `high` if it has an interval.
function chart(title, series, { width, height, label = short, across = String, marks = [] }) {
  const all = series.flatMap((line) => line.points);
  const range = (values, margin) => {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const pad = (high - low || Math.abs(high) || 1) * margin;
    return [low - pad, high + pad];
  };
  const [left, right] = range(all.map((point) => point.x), 0.05);
  const [bottom, top] = range(all.flatMap((point) => [point.low ?? point.y, point.high ?? point.y]), 0.06);
  const x = (value) => 50 + ((value - left) / (right - left)) * (width - 56);
  const y = (value) => 6 + ((top - value) / (top - bottom)) * (height - 28);
  const grid = ticks(bottom, top).map((value) => [
    svg("line", { x1: 50, x2: width, y1: y(value), y2: y(value), stroke: "var(--line)" }),
    svg("text", { x: 44, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const axis = ticks(left, right, true).map((at) => svg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, across(at + 0)));
  const lines = series.map((line, index) => {
    const stroke = COLOURS[index % COLOURS.length];
    const at = (point) => x(point.x) + ("low" in point ? 7 * (index - (series.length - 1) / 2) : 0);
    const path = line.points.map((point) => `${at(point)},${y(point.y)}`).join(" ");
    const dots = line.points.filter((point) => "low" in point || line.points.length < 25).map((point) => [
      svg("line", { x1: at(point), x2: at(point), y1: y(point.low ?? point.y), y2: y(point.high ?? point.y), stroke, opacity: 0.55, "stroke-width": 2 }),
      svg("circle", { cx: at(point), cy: y(point.y), r: 3.5, fill: stroke }, svg("title", {}, `${line.name}: ${label(point.y)}`)),
    ]);
    return [svg("polyline", { points: path, fill: "none", stroke, "stroke-width": 1.8 }), dots.flat()];
  });
  const dotted = marks.filter((mark) => left <= mark.x && mark.x <= right).map((mark) =>
    svg("line", { class: "change", x1: x(mark.x), x2: x(mark.x), y1: 0, y2: height - 20 }, svg("title", {}, mark.what)));
  const legend = series.map((line, index) => line.name && h("span", { style: `color: ${COLOURS[index % COLOURS.length]}` }, `● ${line.name}`));
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, grid, axis, dotted, lines);
  return h("figure", {}, h("figcaption", {}, h("span", {}, title), legend), picture);
}

// Without `autocomplete`, a browser that comes Back would restore the choice, and not what is drawn for it.
const select = (name, labels) => h("select", { "aria-label": name, autocomplete: "off" }, labels.map((label, index) => h("option", { value: index }, label)));

// A select whose choice is drawn below it.
function picker(name, items, label, draw) {
  const choice = select(name, items.map(label));
  const view = h("div", {}, draw(items[0]));
  choice.addEventListener("change", () => view.replaceChildren(draw(items[choice.value])));
  return [choice, view];
}
