// A tree reads from top to bottom, like a conversation. Where it forks, each branch is indented beside a line.
const tag = (name, words = name) => name && h("span", { class: `tag ${name.split(" ")[0]}` }, words.replaceAll("_", " "));
const USES = { reinforced: "trained towards", discouraged: "trained away from", chosen: "chosen", rejected: "rejected" };
const MOST_LISTED = 300;
// Each is explained only under a tree that has it.
const SYMBOLS = [
  ["first answer", "what the model answered before the search changed anything", (node) => node.first],
  ["marked token", "the one that the search changed", (node) => node.branch?.token],
  ["trained towards", "training made this likelier", (node) => node.use === "reinforced"],
  ["trained away from", "training made this less likely", (node) => node.use === "discouraged"],
  ["chosen, rejected", "the two sides of a pair that was trained on", (node) => node.use === "chosen"],
  ["dashed card", "what the model was told, which is never trained on", (node) => node.calls || node.told],
  ["×3", "three samples were the same", (node) => node.count],
  ["N, Q, V", "the step's visits, its merit among its siblings, and the mean value of what follows it", (node) => node.figures],
];

function written(node) {
  const [all, token] = [node.text ?? "", node.branch?.token];
  if (!all) return h("span", { class: "soft" }, "(end)");
  return token && all.startsWith(token) ? h("span", { class: "text" }, h("mark", {}, token), all.slice(token.length)) : text(all);
}

function toolResult([name, given, answer, failure]) {
  return h("div", {}, h("div", { class: "figures" }, "Tool: ", text(`${name} ${given}`)), text(answer), " ", tag(failure));
}

function card(tree, node) {
  const parts = Object.entries(node.parts ?? {}).map(([name, part]) => `${name} ${short(part)}`).join(", ");
  const tags = [
    node.first && tag("first answer"), tag(node.outcome), "reward" in node && tag("reward", `reward ${short(node.reward)}`),
    node.use && tag(node.use, USES[node.use]), node.injected && tag("reference step"), node.count && tag(`×${node.count}`),
  ];
  const [visits, q, v, score] = node.figures ?? [];
  return h("div", { class: `card ${node.calls || node.told ? "result" : ""} ${node.use ?? ""} ${node.outcome === "correct" ? "right" : ""}` },
    tree.is_episode && !node.calls && h("div", { class: "figures" }, node.told ? "Program" : "Model"),
    node.calls ? node.calls.map(toolResult) : written(node),
    tags.some(Boolean) && h("div", {}, tags),
    parts && h("div", { class: "figures parts" }, text(`Parts of the reward: ${parts}`)),
    node.branch && h("div", { class: "why" },
      `Branched here: this token had ${percent(node.branch.own)}, and the one taken first ${percent(node.branch.greedy)}.`),
    node.figures && h("div", { class: "figures" }, `N ${visits} · Q ${q} · V ${v}${score === null ? "" : ` · judge ${short(score)}`}`));
}

// The cards that follow a node: in a row while there is one way on, and then a list of branches.
function below(tree, node) {
  const cards = [];
  while (node.children?.length === 1) {
    node = tree.nodes[node.children[0]];
    cards.push(card(tree, node));
  }
  const branches = (node.children ?? []).map((id) => h("li", {}, card(tree, tree.nodes[id]), below(tree, tree.nodes[id])));
  return h("div", {}, cards, branches.length > 0 && h("ul", {}, branches));
}

function drawTree(tree) {
  const symbols = SYMBOLS.filter(([, , isIn]) => tree.nodes.some(isIn));
  return h("div", {},
    h("div", { class: "question" }, text(tree.question), tree.answer && h("div", { class: "soft" }, "Answer: ", text(tree.answer))),
    h("div", { class: "tree" }, below(tree, tree.nodes[0])),
    h("p", { class: "soft legend" }, symbols.map(([symbol, meaning]) => h("span", {}, h("b", {}, symbol), `: ${meaning}. `))));
}

function explorer() {
  const { shown, all, rounds, all_rounds } = data.trees;
  if (!all) return null;
  const distinct = (key) => [...new Set(shown.map((tree) => tree[key]))].filter(Boolean);
  const equalTo = (key, label) => distinct(key).map((value) => [label(value), (tree) => tree[key] === value]);
  const kinds = [
    ["solved", (tree) => tree.solved === true],
    ["solved after a wrong first answer", (tree) => tree.solved && tree.nodes.some((node) => node.first && node.outcome !== "correct")],
    ["unsolved", (tree) => tree.solved === false],
    ["with a cut-off answer", (tree) => tree.cut_off],
    ["trained on", (tree) => tree.nodes.some((node) => node.use)],
  ].filter(([, test]) => shown.some(test));
  const filters = [["Rounds", equalTo("round", (round) => `round ${round}`)], ["Sources", equalTo("source", String)], ["Outcomes", kinds]]
    .filter(([name, choices]) => choices.length > (name === "Outcomes" ? 0 : 1))
    .map(([name, choices]) => [[`All ${name.toLowerCase()}`, () => true], ...choices])
    .map((choices) => ({ choices, select: select(choices[0][0], choices.map(([label]) => label)) }));
  const search = h("input", { type: "search", "aria-label": "Search", placeholder: "Search questions and answers", autocomplete: "off" });
  const textOf = (tree, node) => [node.text ?? "", ...(node.calls ?? []).flat()].join("");
  const answersIn = (tree, node, before = "") => node.children
    ? node.children.flatMap((id) => answersIn(tree, tree.nodes[id], before + textOf(tree, node))) : [before + textOf(tree, node)];
  const holds = (tree, wanted) => [tree.question, ...answersIn(tree, tree.nodes[0])].some((each) => each.toLowerCase().includes(wanted));
  const label = (tree) => [`Round ${tree.round}`, tree.solved !== null && (tree.solved ? "solved" : "unsolved"), tree.question.slice(0, 90)].filter(Boolean).join(" · ");
  const view = h("div", {});
  const update = () => {
    const wanted = search.value.toLowerCase();
    const found = shown.filter((tree) => filters.every(({ choices, select }) => choices[select.value][1](tree)) && (!wanted || holds(tree, wanted)));
    const listed = found.length > MOST_LISTED ? `, of which the list has the first ${MOST_LISTED}` : "";
    view.replaceChildren(h("p", { class: "soft matches" }, `${found.length} of ${shown.length} match${listed}.`),
      ...(found.length ? picker("Tree", found.slice(0, MOST_LISTED), label, drawTree) : []));
  };
  [search, ...filters.map((filter) => filter.select)].forEach((control) => control.addEventListener("input", update));
  update();
  const from = rounds < all_rounds ? `, from ${rounds} of ${all_rounds} rounds` : "";
  const extent = shown.length === all ? `All ${all} trees of the run.`
    : `A random sample of ${shown.length} of the run's ${all} trees${from}; ${all - shown.length} are left out. \`mcts-dpo answers\` searches them all.`;
  return section("Trees", h("p", { class: "soft extent" }, extent), h("div", {}, search, filters.map((filter) => filter.select)), view);
}
