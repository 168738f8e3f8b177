const series = data.rows.filter((entry) => entry.curve.length)
  .map((entry) => ({ name: entry.settings, points: entry.curve.map((at) => ({ ...at, x: at.tokens, y: at.mean })) }));
const inPoints = data.rows.every((entry) => entry.measures.validation === "accuracy");
const [head, ...body] = data.table;
document.querySelector("main").append(
  h("h1", {}, data.name),
  section("Each run's best round", h("p", { class: "soft" }, "Means over seeds, with 95% intervals. Accuracies are in points."),
    h("div", { class: "scroll" }, h("table", {}, row("th", head), body.map((cells) => row("td", cells))))),
  series.length ? section("Validation, by sampled tokens",
    chart("Means over seeds, with 95% intervals", series, { width: 760, height: 300, label: inPoints ? points : short, across: compact })) : "",
);
