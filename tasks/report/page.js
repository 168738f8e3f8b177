"use strict";
// Everything from the run enters the page through `append`, as text nodes. Nothing is ever parsed as HTML.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2457c5", "#d1600a", "#157a4a", "#8a3fb3", "#5d6878"];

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
const valueOf = (score) => score.accuracy ?? score.judge_score;
const describe = (score) =>
  "accuracy" in score
    ? `${percent(score.accuracy)} (${(100 * score.low).toFixed(1)} to ${(100 * score.high).toFixed(1)})`
    : `judge's score ${short(score.judge_score)}, not an accuracy`;
const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);
const row = (cell, values, attributes = {}) => h("tr", attributes, values.map((value) => h(cell, {}, value)));

function ticks(low, high, whole) {
  const rough = (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// Each series is {name, points}, and each point {x, y}, with `low` and `high` if it has an interval.
function chart(title, series, { width, height, label = short }) {
  const points = series.flatMap((line) => line.points);
  const range = (values, margin) => {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const pad = (high - low || Math.abs(high) || 1) * margin;
    return [low - pad, high + pad];
  };
  const [left, right] = range(points.map((point) => point.x), 0.05);
  const [bottom, top] = range(points.flatMap((point) => [point.low ?? point.y, point.high ?? point.y]), 0.06);
  const x = (value) => 50 + ((value - left) / (right - left)) * (width - 56);
  const y = (value) => 6 + ((top - value) / (top - bottom)) * (height - 28);
  const grid = ticks(bottom, top).map((value) => [
    svg("line", { x1: 50, x2: width, y1: y(value), y2: y(value), stroke: "#e6eaf0" }),
    svg("text", { x: 44, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  const axis = ticks(left, right, true).map((at) => svg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, String(at + 0)));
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

const sets = [...new Set(data.rounds.flatMap((round) => Object.keys(round.eval)))];

function header() {
  const [first, best] = [0, data.best].map((number) => data.rounds.find((round) => round.round === number));
  const set = best && ["test", "validation"].find((name) => first.eval[name] && best.eval[name]);
  const change = set && (data.best
    ? `On ${set}: ${describe(first.eval[set])} at round 0, and ${describe(best.eval[set])} at round ${data.best}, the best on validation.`
    : `On ${set}: ${describe(first.eval[set])} at round 0. No later round has beaten it on validation.`);
  const warnings = data.rounds.flatMap((round) => round.warnings.map((warning) => `Round ${round.round}: ${warning}`));
  return h("header", {}, h("h1", {}, data.name), h("div", { class: "soft" }, `${data.model} · ${data.objective}`),
    h("p", { class: "lead" }, change), warnings.slice(-6).map((warning) => h("p", { class: "warning" }, warning)));
}

function accuracy() {
  if (!sets.length) return null;
  const series = sets.map((name) => ({
    name,
    points: data.rounds.filter((round) => round.eval[name]).map((round) => ({ x: round.round, y: valueOf(round.eval[name]), ...round.eval[name] })),
  }));
  const graded = series.every((line) => "accuracy" in line.points[0]);
  const label = graded ? (share) => `${short(100 * share)}%` : short;
  const rows = data.rounds.map((round) => row("td",
    [`${round.round}${round.round === data.best ? " (best)" : ""}`, ...sets.map((name) => round.eval[name] && describe(round.eval[name]))],
    { class: round.round === data.best ? "best" : "" }));
  return section(graded ? "Accuracy" : "Scores", h("div", { class: "columns" },
    chart("By round, with 95% intervals", series, { width: 520, height: 220, label }),
    h("div", {}, h("table", {}, row("th", ["round", ...sets]), rows))));
}

function training() {
  const panels = {
    Loss: { loss: "" },
    "Pairs ranked right": { accuracy: "" },
    "Log-prob.": { chosen_logprob: "chosen", rejected_logprob: "rejected", logprob: "" },
    "KL to the reference": { kl: "" },
    "Learning rate": { learning_rate: "" },
  };
  const charts = Object.entries(panels).map(([title, figures]) => {
    const series = Object.entries(figures)
      .map(([key, name]) => ({ name, points: data.curve.filter((point) => key in point).map((point) => ({ x: point.update, y: point[key] })) }))
      .filter((line) => line.points.length);
    return series.length ? chart(title, series, { width: 260, height: 140 }) : null;
  });
  return data.curve.length ? section("Training, by update", h("div", { class: "columns small" }, charts)) : null;
}

// A select whose choice is drawn below it.
function picker(name, items, label, draw) {
  const select = h("select", { "aria-label": name }, items.map((item, index) => h("option", { value: index }, label(item))));
  const view = h("div", {}, draw(items[0]));
  select.addEventListener("change", () => view.replaceChildren(draw(items[select.value])));
  return [select, view];
}

function funnel() {
  const rounds = data.rounds.filter((round) => round.examples.problems).reverse();
  const bars = (entries) => h("div", {}, entries.filter(([, count]) => count !== null).map(([name, count, kind]) =>
    h("div", { class: `bar ${kind ?? ""}` }, h("span", {}, name), h("i", { style: `width: ${(100 * count) / (entries[0][1] || 1)}%` }), String(count))));
  const draw = ({ examples, solved }) => {
    const dropped = Object.entries(examples.dropped).map(([reason, count]) => [`dropped: ${reason.replaceAll("_", " ")}`, count, "dropped"]);
    const kept = (examples.traces || examples.pairs) + examples.held_out;
    return h("div", { class: "columns" },
      bars([["problems", examples.problems], ["solved by the model", solved], ["gave something to train on", examples.problems_with_examples]]),
      bars([["candidates", dropped.reduce((sum, entry) => sum + entry[1], kept)], ...dropped, [examples.traces ? "kept traces" : "kept pairs", kept]]));
  };
  return rounds.length ? section("From problems to pairs", picker("Round", rounds, (round) => `Round ${round.round}`, draw)) : null;
}

function explorer() {
  const tag = (name) => name && h("span", { class: `tag ${name.split(" ")[0]}` }, name.replaceAll("_", " "));
  const step = (tree, id) => {
    const node = tree.nodes[id];
    const [visits, q, v, prior, score] = node.figures;
    const figures = `N ${visits} · Q ${q} · V ${v} · prior ${prior}${score === null ? "" : ` · judge ${short(score)}`}`;
    const tags = [node.committed && "committed", node.role, node.outcome, node.injected && "reference step", node.count > 1 && `×${node.count}`];
    const why = node.branch && h("span", { class: "why" },
      `Branched here: the first token had ${percent(node.branch.own)} against the greedy token's ${percent(node.branch.greedy)}, ` +
      `which promised an answer ${percent(node.branch.promise)} as likely as the first.`);
    const line = [h("span", { class: "figures" }, figures), tags.map(tag), why, text(node.text.join("") ? node.text : ["(end)"])];
    const body = node.children.length
      ? h("details", node.committed || tree.branches ? { open: "" } : {}, h("summary", {}, line), node.children.map((child) => step(tree, child)))
      : h("div", { class: "leaf" }, line);
    return h("div", { class: node.committed ? "step committed" : "step" }, body);
  };
  const draw = (tree) => h("div", {},
    h("div", { class: "question" }, text(tree.question), tree.answer.join("") && h("div", { class: "soft" }, "Answer: ", text(tree.answer))),
    tree.nodes[0].children.map((child) => step(tree, child)));
  const label = (tree) => [`Round ${tree.round}`, tree.solved ? "solved" : "unsolved", tree.branches && `${tree.branches} branches`,
    tree.pairs && `${tree.pairs} pairs`, tree.title].filter(Boolean).join(" · ");
  const note = h("p", { class: "soft" }, "The first trees of some rounds. Click a step to open it. At a fork, the chosen and rejected steps form a pair.");
  const telling = (tree) => Number(tree.pairs > 0 || (tree.solved && tree.branches > 0));
  const trees = data.trees.toSorted((a, b) => telling(b) - telling(a));
  return trees.length ? section("Trees", note, picker("Tree", trees, label, draw)) : null;
}

function flips() {
  if (!data.flips) return null;
  const list = (name, { count, shown }) => h("details", {}, h("summary", {}, `${count} ${name}${shown.length < count ? ` (${shown.length} shown)` : ""}`),
    shown.map(([question, answer, before, after]) => h("div", { class: "flip step" }, text(question), h("div", { class: "soft" }, "Answer: ", text(answer)),
      h("div", { class: "columns" }, [[0, before], [data.flips.round, after]].map(([round, response]) =>
        h("div", {}, h("div", { class: "figures" }, `Round ${round}`), text(response)))))));
  return section(`Validation answers that flipped by round ${data.flips.round}`, list("became right", data.flips.won), list("became wrong", data.flips.lost));
}

function settings() {
  const rows = Object.entries(data.settings).map(([key, value]) => row("td", [key, text([value])]));
  return section("Settings", h("details", {}, h("summary", {}, "As the run last ran"), h("table", {}, rows)));
}

document.querySelector("main").append(...[header, accuracy, training, funnel, explorer, flips, settings].map((part) => part()).filter(Boolean));
