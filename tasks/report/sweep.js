const series = data.rows.filter((entry) => entry.curve.length)
  .map((entry) => ({ name: entry.settings, points: entry.curve.map((at) => ({ ...at, x: at.tokens, y: at.mean })) }));
const [head, ...body] = data.table;
document.querySelector("main").append(
  h("h1", {}, data.name),
  section("Each run's best round", h("p", { class: "soft" }, "Means over seeds, in points, with 95% intervals."),
    h("div", { class: "scroll" }, h("table", {}, row("th", head), body.map((cells) => row("td", cells))))),
  series.length ? section("Validation, by sampled tokens",
    chart("Means over seeds, with 95% intervals", series, { width: 760, height: 300, label: points, across: compact })) : "",
);
