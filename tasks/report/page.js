const runs = [data, data.other].filter(Boolean);
const sets = [...new Set(runs.flatMap((run) => run.rounds.flatMap((round) => Object.keys(round.eval))))];
const SMALL = { width: 340, height: 190 };

function header() {
  const { state, trained, planned, cause } = data.state;
  const progress = `${trained} of ${planned} rounds trained`;
  const standing = {
    running: `Running, with ${progress} when this page was made.`,
    finished: `Finished, with ${progress}.`,
    idle: `Not running, with ${progress}. Its last command ended well.`,
    interrupted: `Interrupted, with ${progress}. Its command goes on from there.`,
    failed: `Failed, with ${progress}.`,
  }[state];
  const warnings = data.rounds.flatMap((round) => round.warnings.map((warning) => `Round ${round.round}: ${warning}`));
  return h("header", {}, h("h1", {}, data.name), h("p", { class: `state ${state}` }, standing, cause && h("div", {}, text(cause))),
    h("div", { class: "soft" }, text(data.about)),
    data.findings.map((finding, place) => h("p", { class: place ? "" : "lead" }, finding)),
    data.verdict && h("p", { class: "lead verdict" }, data.verdict),
    warnings.length > 6 && h("p", { class: "soft" }, `The latest 6 of ${warnings.length} warnings:`),
    warnings.slice(-6).map((warning) => h("p", { class: "warning" }, warning)));
}

// Dotted lines, at the rounds with which something changed.
const marksAlong = (axis) => data.changes.map(([number, what]) => ({ x: data.rounds.find((round) => round.round >= number)?.[axis], what }))
  .filter((mark) => mark.x !== undefined);

function scores() {
  if (!sets.length) return null;
  const kindOf = (score) => ["reward", "accuracy", "judge_score"].find((kind) => kind in score);
  const series = (axis) => runs.flatMap((run) => sets.map((name) => ({
    name: data.other ? `${run.name}: ${name}` : name,
    source: name.split("/").slice(1).join("/"),
    points: run.rounds.filter((round) => round.eval[name]).map((round) => ({ x: round[axis], y: valueOf(round.eval[name]), ...round.eval[name] })),
  }))).filter((line) => line.points.length);
  // Accuracies share an axis. Rewards have one for each source, since their scales may differ.
  const titleOf = (line) => ({ accuracy: "Accuracy", reward: `Mean reward${line.source && ` on ${line.source}`}`, judge_score: "The judge's score" })[kindOf(line.points[0])];
  const axes = { round: ["by round", String], tokens: ["by sampled tokens", compact], elapsed: ["by seconds of work", compact] };
  const hasCourse = series("round").some((line) => line.points.length > 1);
  const charts = hasCourse && [...new Set(series("round").map(titleOf))].map((title) => h("div", { class: "columns small" },
    Object.entries(axes).map(([axis, [by, across]]) => chart(`${title}, ${by}`, series(axis).filter((line) => titleOf(line) === title),
      { ...SMALL, label: title === "Accuracy" ? points : short, across, marks: marksAlong(axis) }))));
  const table = (run) => h("div", {}, data.other && h("b", {}, run.name), h("table", {}, row("th", ["round", "sampled tokens", ...sets]),
    run.rounds.filter((round) => Object.keys(round.eval).length).map((round) => row("td",
      [`${round.round}${round.round === run.best ? " (best)" : ""}`, round.tokens.toLocaleString("en"), ...sets.map((name) => round.eval[name] && describe(round.eval[name]))],
      { class: round.round === run.best ? "best" : "" }))));
  const thinned = data.rounds.length < data.all_rounds && h("p", { class: "soft" }, `This page shows ${data.rounds.length} of the ${data.all_rounds} rounds.`);
  return section("Held-out scores, with 95% intervals", thinned, charts, h("div", { class: "columns" }, runs.map(table)));
}

function learning() {
  const lines = (names, valueAt) => [...new Set(names)].map((name) => ({
    name, points: data.rounds.map((round) => ({ x: round.round, ...valueAt(round, name) })).filter((point) => point.y !== undefined),
  })).filter((line) => line.points.length);
  const sources = data.rounds.flatMap((round) => Object.keys(round.first));
  const options = { ...SMALL, marks: marksAlong("round") };
  const shares = lines(sources, (round, source) => ({ y: round.first[source]?.first_try }));
  const rewards = lines(sources, (round, source) => ({ y: round.first[source]?.first_reward }));
  const parts = sets.filter((set) => set.startsWith("validation")).map((set) => [set,
    lines(data.rounds.flatMap((round) => Object.keys(round.eval[set]?.parts ?? {})), (round, name) => ({ y: round.eval[set]?.parts?.[name]?.mean, ...round.eval[set]?.parts?.[name] }))]);
  const charts = [
    shares.length > 0 && chart("Right at the first try", shares, { ...options, label: points }),
    ...rewards.map((line) => chart("Reward at the first try", [line], options)),
    ...parts.map(([set, series]) => series.some((line) => line.points.length > 1) && chart(`Parts of the reward, on ${set}`, series, options)),
  ].filter(Boolean);
  return charts.length ? section("Learning, by round",
    h("p", { class: "soft" }, "A first try is on a round's own problems, before it trains on them. Those differ from round to round, so expect noise."),
    h("div", { class: "columns small" }, charts)) : null;
}

function changes() {
  return data.changes.length ? section("Changes in the course of the run", h("p", { class: "soft" }, "The charts mark each with a dotted line."),
    h("table", { class: "changes" }, row("th", ["from round", "what"]), data.changes.map(([round, what]) => row("td", [round, text(what)])))) : null;
}

function differences() {
  if (!data.other) return null;
  const keys = Object.keys({ ...data.settings, ...data.other.settings }).filter((key) => data.settings[key] !== data.other.settings[key]);
  return section("Settings that differ", h("table", {}, row("th", ["setting", data.name, data.other.name]),
    keys.map((key) => row("td", [key, text(data.settings[key] ?? ""), text(data.other.settings[key] ?? "")]))));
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

function time() {
  const total = Object.values(data.time).reduce((sum, seconds) => sum + seconds, 0);
  const share = ([name, seconds]) => row("td", [name, Math.round(seconds).toLocaleString("en"), percent(seconds / total)], { class: name === "total" ? "best" : "" });
  const rounds = data.rounds.filter((round) => round.pace.seconds);
  const cells = ({ round, pace }) => [round, short(pace.seconds), Math.round(pace.tokens_per_second).toLocaleString("en"), percent(pace.idle_share)];
  return total ? section("Where the time went",
    h("table", { class: "time" }, row("th", ["stage", "seconds", "share"]), [...Object.entries(data.time), ["total", total]].map(share)),
    rounds.length > 0 && h("details", {}, h("summary", {}, "By round"),
      h("p", { class: "soft" }, "From the start of a round's search to the end of its training. Idle is the share in which neither the engine nor the trainer computed."),
      h("table", {}, row("th", ["round", "seconds", "sampled tokens a second", "idle"]), rounds.map((round) => row("td", cells(round)))))) : null;
}

function funnel() {
  const rounds = data.rounds.filter((round) => round.examples.problems).reverse();
  const bars = (entries) => h("div", {}, entries.filter(([, count]) => count !== null).map(([name, count, kind]) =>
    h("div", { class: `bar ${kind ?? ""}` }, h("span", {}, name), h("i", { style: `width: ${(100 * count) / (entries[0][1] || 1)}%` }), String(count))));
  const draw = ({ examples, solved }) => {
    const dropped = Object.entries(examples.dropped).map(([reason, count]) => [`dropped: ${reason.replaceAll("_", " ")}`, count, "dropped"]);
    const kept = (examples.traces || examples.pairs) + examples.held_out;
    return h("div", { class: "columns" },
      bars([["problems", examples.problems], ["solved by the model", solved ?? null], ["gave something to train on", examples.problems_with_examples]]),
      bars([["candidates", dropped.reduce((sum, entry) => sum + entry[1], kept)], ...dropped, [examples.traces ? "kept traces" : "kept pairs", kept]]));
  };
  return rounds.length ? section("From problems to examples", picker("Round", rounds, (round) => `Round ${round.round}`, draw)) : null;
}

function problems() {
  if (!data.problems) return null;
  const draw = ({ count, shown }) => h("div", {}, shown.length < count && h("p", { class: "soft" }, `The first ${shown.length}:`),
    shown.map(([question, answer, before, after]) => h("details", { class: "flip" },
      h("summary", {}, text(question), answer && h("span", { class: "soft" }, " Answer: ", text(answer))),
      h("div", { class: "columns" }, [[0, before], [data.problems.round, after]].map(([round, response]) =>
        h("div", {}, h("div", { class: "soft" }, `Round ${round}`), text(response)))))));
  return section(`Validation problems, from round 0 to round ${data.problems.round}`,
    picker("Problems", data.problems.groups, (group) => `${group.name} (${group.count})`, draw));
}

function settings() {
  const rows = Object.entries(data.settings).map(([key, value]) => row("td", [key, text(value)]));
  return section("Settings", h("details", {}, h("summary", {}, "As the run last ran"), h("table", {}, rows)));
}

document.querySelector("main").append(...[header, scores, learning, changes, differences, explorer, problems, training, time, funnel, settings].map((part) => part()).filter(Boolean));
