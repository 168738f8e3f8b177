const series = data.rows.filter((entry) => entry.curve.length)
  .map((entry) => ({ name: entry.settings, points: entry.curve.map((at) => ({ x: at.tokens, y: at.mean })) }));
const measures = new Set(data.rows.map((entry) => entry.measures.validation));
const [head, ...body] = data.table;
const links = (entry) => entry.pages.map((page, place) => [h("a", { href: `./${encodeURIComponent(page)}` }, `run ${place + 1}`), " "]);
document.querySelector("main").append(
  h("h1", {}, data.name),
  h("p", { class: "lead verdict" }, data.verdict),
  section("Each run's best round",
    h("p", { class: "soft" }, "Means over seeds. A 95% interval covers the luck of the problems, and with several seeds their spread too. Accuracies are in points."),
    h("div", { class: "scroll" }, h("table", {}, row("th", [...head, "reports"]), body.map((cells, place) => row("td", [...cells, links(data.rows[place])]))))),
  series.length && measures.size === 1 ? section("Validation, by sampled tokens",
    chart("Means over seeds", series, { width: 760, height: 300, label: measures.has("accuracy") ? points : short, across: compact })) : "",
);
