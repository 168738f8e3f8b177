const sets = [...new Set(data.rounds.flatMap((round) => Object.keys(round.eval)))];

function header() {
  const [first, best] = [0, data.best].map((number) => data.rounds.find((round) => round.round === number));
  const set = best && ["test", "validation"].find((name) => first.eval[name] && best.eval[name]);
  const change = set && (data.best
    ? `On ${set}: ${describe(first.eval[set])} at round 0, and ${describe(best.eval[set])} at round ${data.best}, the best on validation.`
    : `On ${set}: ${describe(first.eval[set])} at round 0. No later round has beaten it on validation.`);
  const warnings = data.rounds.flatMap((round) => round.warnings.map((warning) => `Round ${round.round}: ${warning}`));
  return h("header", {}, h("h1", {}, data.name), h("div", { class: "soft" }, data.about),
    h("p", { class: "lead" }, change), warnings.slice(-6).map((warning) => h("p", { class: "warning" }, warning)));
}

function accuracy() {
  if (!sets.length) return null;
  const runs = [data, data.other].filter(Boolean);
  const named = (run, name) => (data.other ? `${run.name}: ${name}` : name);
  const series = (axis) => runs.flatMap((run) => sets.map((name) => ({
    name: named(run, name),
    points: run.rounds.filter((round) => round.eval[name]).map((round) => ({ x: round[axis], y: valueOf(round.eval[name]), ...round.eval[name] })),
  }))).filter((line) => line.points.length);
  const graded = series("round").every((line) => "accuracy" in line.points[0]);
  const axes = { round: ["By round", String], tokens: ["By sampled tokens", compact], elapsed: ["By seconds of work", compact] };
  const charts = Object.entries(axes).map(([axis, [title, across]]) =>
    chart(title, series(axis), { width: 340, height: 190, label: graded ? points : short, across }));
  const partsOf = (round) => round.eval[sets[0]]?.parts ?? {};
  const parts = [...new Set(data.rounds.flatMap((round) => Object.keys(partsOf(round))))].map((name) => ({
    name,
    points: data.rounds.filter((round) => name in partsOf(round)).map((round) => ({ x: round.round, y: partsOf(round)[name].mean, ...partsOf(round)[name] })),
  }));
  if (parts.length) charts.push(chart(`Its parts, on ${sets[0]}`, parts, { width: 340, height: 190, label: short, across: String }));
  const table = (run) => h("div", {}, data.other && h("b", {}, run.name), h("table", {}, row("th", ["round", "sampled tokens", ...sets]),
    run.rounds.map((round) => row("td",
      [`${round.round}${round.round === run.best ? " (best)" : ""}`, round.tokens.toLocaleString("en"), ...sets.map((name) => round.eval[name] && describe(round.eval[name]))],
      { class: round.round === run.best ? "best" : "" }))));
  const other = series("round").every((line) => "reward" in line.points[0]) ? "Mean reward, with 95% intervals" : "Scores";
  return section(graded ? "Accuracy, with 95% intervals" : other, h("div", { class: "columns small" }, charts), h("div", { class: "columns" }, runs.map(table)));
}

function differences() {
  if (!data.other) return null;
  const keys = Object.keys({ ...data.settings, ...data.other.settings }).filter((key) => data.settings[key] !== data.other.settings[key]);
  return section("Settings that differ", h("table", {}, row("th", ["setting", data.name, data.other.name]),
    keys.map((key) => row("td", [key, text([data.settings[key] ?? ""]), text([data.other.settings[key] ?? ""])]))));
}

function training() {
  const panels = {
    Loss: { loss: "" },
    "Pairs ranked right": { accuracy: "" },
    "Log-prob.": { chosen_logprob: "chosen", rejected_logprob: "rejected", logprob: "" },
    "KL to the reference": { kl: "" },
    "Divergence from the teacher": { divergence: "" },
    "Tokens clipped": { clipped_share: "" },
    "Gradient norm": { gradient_norm: "" },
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

function pace() {
  const rounds = data.rounds.filter((round) => round.pace.seconds);
  const cells = ({ round, pace }) => [round, short(pace.seconds), Math.round(pace.tokens_per_second).toLocaleString("en"), percent(pace.idle_share)];
  return rounds.length ? section("Where the time went",
    h("p", { class: "soft" }, "From the start of a round's search until its model is stored. Idle is the share in which neither the engine nor the trainer computed."),
    h("table", {}, row("th", ["round", "seconds", "sampled tokens a second", "idle"]), rounds.map((round) => row("td", cells(round))))) : null;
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

function problems() {
  if (!data.problems) return null;
  const draw = ({ count, shown }) => h("div", {}, shown.length < count && h("p", { class: "soft" }, `The first ${shown.length}:`),
    shown.map(([question, answer, before, after]) => h("details", { class: "flip" },
      h("summary", {}, text(question), answer.join("") && h("span", { class: "soft" }, " Answer: ", text(answer))),
      h("div", { class: "columns" }, [[0, before], [data.problems.round, after]].map(([round, response]) =>
        h("div", {}, h("div", { class: "soft" }, `Round ${round}`), text(response)))))));
  return section(`Validation problems, from round 0 to round ${data.problems.round}`,
    picker("Problems", data.problems.groups, (group) => `${group.name} (${group.count})`, draw));
}

function settings() {
  const rows = Object.entries(data.settings).map(([key, value]) => row("td", [key, text([value])]));
  return section("Settings", h("details", {}, h("summary", {}, "As the run last ran"), h("table", {}, rows)));
}

document.querySelector("main").append(...[header, accuracy, differences, explorer, problems, training, pace, funnel, settings].map((part) => part()).filter(Boolean));
