// A tree grows from left to right. Each card is a step, and its children stand in a column beside it.
const tag = (name) => name && h("span", { class: `tag ${name.split(" ")[0]}` }, name.replaceAll("_", " "));
const SYMBOLS = [
  ["N", "how often the search went through the step"],
  ["V", "the mean value of what follows it"],
  ["Q", "its merit among its siblings, by which pairs are ranked"],
  ["prior", "how likely the model found it"],
  ["blue line", "the path that the search settled on"],
  ["chosen, rejected", "the two sides of a pair that was trained on"],
  ["dashed card", "what a tool answered, which is never trained on"],
  ["×3", "three samples were the same"],
];

function result(tree, node) {
  const calls = node.calls.map(([name, given, answer, failure]) =>
    h("div", {}, h("div", { class: "figures" }, text([`${name} ${given}`])), text([answer]), failure && h("div", {}, tag(failure))));
  return h("li", { class: node.committed ? "step committed" : "step" }, h("div", { class: "card result" }, calls, tag(node.outcome)), branches(tree, node));
}

function step(tree, id) {
  const node = tree.nodes[id];
  if (node.calls.length) return result(tree, node);
  const [visits, q, v, prior, score] = node.figures;
  const extras = [score !== null && `judge ${short(score)}`, node.reward !== null && `reward ${short(node.reward)}`];
  const figures = [`N ${visits} · Q ${q} · V ${v} · prior ${prior}`, ...extras].filter(Boolean).join(" · ");
  const tags = [node.role, node.outcome, node.injected && "reference step", node.count > 1 && `×${node.count}`];
  const why = node.branch && h("div", { class: "why" },
    `Branched here: this token had ${percent(node.branch.own)}, and the one taken first ${percent(node.branch.greedy)}.`);
  const card = h("div", { class: `card ${node.role ?? ""} ${node.outcome === "correct" ? "right" : ""}` },
    text(node.text.join("") ? node.text : ["(end)"]), h("div", {}, tags.map(tag)), why, h("div", { class: "figures" }, figures));
  return h("li", { class: node.committed ? "step committed" : "step" }, card, branches(tree, node));
}

const branches = (tree, node) => node.children.length > 0 && h("ul", {}, node.children.map((child) => step(tree, child)));

function explorer() {
  const draw = (tree) => h("div", {},
    h("div", { class: "question" }, text(tree.question), tree.answer.join("") && h("div", { class: "soft" }, "Answer: ", text(tree.answer))),
    h("div", { class: "scroll tree" }, branches(tree, tree.nodes[0])));
  const label = (tree) => [`Round ${tree.round}`, tree.solved !== null && (tree.solved ? "solved" : "unsolved"), tree.branches && `${tree.branches} ${tree.branches === 1 ? "branch" : "branches"}`,
    tree.pairs && `${tree.pairs} pairs`, tree.title].filter(Boolean).join(" · ");
  const legend = h("p", { class: "soft legend" }, SYMBOLS.map(([symbol, meaning]) => h("span", {}, h("b", {}, symbol), `: ${meaning}. `)));
  const trees = data.trees.toSorted((a, b) => b.telling - a.telling);
  return trees.length ? section("Trees", picker("Tree", trees, label, draw), legend) : null;
}
