"use strict";
// Everything from the run enters the page through `append`, as text nodes. Nothing is ever parsed as HTML.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2457c5", "#d1600a", "#157a4a", "#8a3fb3", "#5d6878", "#0d8a96", "#b3362b", "#8a6d00"];

const builder = (namespace) => (tag, attributes, ...children) => {
  const element = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(3).filter((child) => child || child === 0));
  return element;
};
const [h, svg, mathml] = ["1999/xhtml", "2000/svg", "1998/Math/MathML"].map(builder);
const formula = (part) => (typeof part === "string" ? part : mathml(part[0], part[1], part[2].map(formula)));
const text = (parts) => h("span", { class: "text" }, parts.map(formula));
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
function chart(title, series, { width, height, label = short, across = String }) {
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
    svg("line", { x1: 50, x2: width, y1: y(value), y2: y(value), stroke: "#e6eaf0" }),
    svg("text", { x: 44, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const axis = ticks(left, right, true).map((at) => svg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, across(at + 0)));
  const lines = series.map((line, index) => {
    const stroke = COLOURS[index % COLOURS.length];
    const at = (point) => x(point.x) + ("low" in point ? 7 * (index - (series.length - 1) / 2) : 0);
    const path = line.points.map((point) => `${at(point)},${y(point.y)}`).join(" ");
    const marks = line.points.filter((point) => "low" in point || line.points.length === 1).map((point) => [
      svg("line", { x1: at(point), x2: at(point), y1: y(point.low ?? point.y), y2: y(point.high ?? point.y), stroke, opacity: 0.55, "stroke-width": 2 }),
      svg("circle", { cx: at(point), cy: y(point.y), r: 3.5, fill: stroke }, svg("title", {}, `${line.name}: ${label(point.y)}`)),
    ]);
    return [svg("polyline", { points: path, fill: "none", stroke, "stroke-width": 1.8 }), marks.flat()];
  });
  const legend = series.map((line, index) => line.name && h("span", { style: `color: ${COLOURS[index % COLOURS.length]}` }, `● ${line.name}`));
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, grid, axis, lines);
  return h("figure", {}, h("figcaption", {}, h("span", {}, title), legend), picture);
}

// A select whose choice is drawn below it.
function picker(name, items, label, draw) {
  const select = h("select", { "aria-label": name }, items.map((item, index) => h("option", { value: index }, label(item))));
  const view = h("div", {}, draw(items[0]));
  select.addEventListener("change", () => view.replaceChildren(draw(items[select.value])));
  return [select, view];
}
