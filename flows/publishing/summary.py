"""How a run's rounds are shown: in the terminal, and in Prefect's UI."""

import logging
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from infra.machine.progress import duration, printable
from infra.runs.record import RunRecord
from infra.runs.views.history import Change
from infra.runs.views.status import round_status
from mcts_core.config import Config
from mcts_core.config.readers import values_of
from mcts_core.evaluation.summary import describe_score, scores_in

log = logging.getLogger("mcts_dpo")
RECENT_ROUNDS = 20


def rounds_table(state: dict[str, Any]) -> list[list[str]]:
    """A header and one row a round."""
    rounds = state["rounds"]
    evaluated = {entry["round"]: _scores_of(entry) for entry in rounds}
    names = {name for found in evaluated.values() for name in found}
    sets = sorted(names, key=lambda name: (not name.startswith("validation"), name))
    noun = "traces" if any(entry["traces"] for entry in rounds) else "pairs"
    rewards = any("held_out" in entry["train"] for entry in rounds)
    rows = [["round", "trees", noun, *sets, *(["held-out pairs"] if rewards else []), "time"]]
    for entry in rounds:
        scores = [evaluated[entry["round"]].get(name, "") for name in sets]
        if rewards:
            held = entry["train"].get("held_out")
            scores.append(describe_score(held | {"accuracy": held["mean"]}) if held else "")
        minutes, seconds = divmod(round(sum(entry["seconds"].values())), 60)
        label = f"{entry['round']} (best)" if entry["round"] == state["best"] else str(entry["round"])
        rows.append([label, str(entry["trees"]), str(entry[noun]), *scores, f"{minutes}:{seconds:02}"])
    return rows


def _scores_of(entry: dict[str, Any]) -> dict[str, str]:
    """A round's scores in words, by set, and by source where a set has several."""
    scores: dict[str, str] = {}
    for name, summary in entry["eval"].items():
        parts = scores_in(name, summary) if "by_source" in summary else {name: summary}
        scores |= {key: describe_score(part) for key, part in parts.items()}
    return scores


def sweep_table(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Each setting's best rounds, as means over seeds. Accuracies are in points."""

    def describe(row: dict[str, Any], name: str) -> str:
        if not (found := row["best"].get(name)):
            return ""
        label = {"accuracy": "", "reward": "mean reward ", "judge_score": "judge's score "}[row["measures"][name]]
        mean, *bounds = (
            f"{found[key]:.3f}" if label else f"{100 * found[key]:.1f}"
            for key in ("mean", "low", "high")
            if key in found
        )
        return label + mean + (" ({} to {})".format(*bounds) if bounds else "")

    sets = list(dict.fromkeys(name for row in rows for name in row["best"]))
    return [["settings", "seeds", "best round", "sampled tokens", *sets]] + [
        [
            row["settings"],
            str(len(row["runs"])),
            ", ".join(str(number or "0 (untrained)") for number in row["best_rounds"]),
            f"{row['sampled_tokens']:,.0f}",
            *(describe(row, name) for name in sets),
        ]
        for row in rows
    ]


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def describe_live(entry: dict[str, Any]) -> str:
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in entry["figures"].items())
    return f"Round {entry['round']} {entry['stage']}: {entry['done']} of {entry['total']}; {figures}"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(Text(cell)) for cell in rows[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def print_status(state: dict[str, Any]) -> None:
    print_table(rounds_table(state))
    if best := next((entry for entry in state["rounds"] if entry["round"] == state["best"]), None):
        print(f"Best model: {best['model'] or best['adapter'] or 'not stored; `mcts-dpo export` makes it'}")
    if state["champion"] != state["best"]:
        print(f"The champion is pinned to round {state['champion']}")
    for number, notes in state["changes"].items():
        print(f"From round {number}: {printable('; '.join(notes))}")
    if state["state"]["state"] == "failed":
        print(f"The last command failed: {printable(state['state']['cause'])}")
    if begun := state["unfinished"]:
        print(f"Round {begun['round']} is unfinished; it has done: {', '.join(begun['seconds'])}")
    for entry in state.get("live", ()):
        print(describe_live(entry))


def announce_round(record: RunRecord, config: Config, number: int) -> None:
    """Say which round begins, and from the pace of the latest ones, how long the run has to go."""
    recent = [m for m in record.manifests.values() if max(1, number - RECENT_ROUNDS) <= m.round < number]
    left = ""
    if recent:
        each = sum(manifest.seconds for manifest in recent) / len({manifest.round for manifest in recent})
        left = f", with about {duration(each * (config.rounds - number + 1))} of work left"
    log.info("Round %d of %d%s", number, config.rounds, left)


def announce_changes(record: RunRecord, config: Config) -> None:
    """Say which settings differ from those of the last trained round, so that no change goes unnoticed."""
    last, values, changes = max(record.rounds, default=0), values_of(config), dict[str, Any]()
    for manifest in record.manifests.values():
        if 0 < last == manifest.round < config.rounds and not manifest.is_evaluation:
            changes |= {key: value for key, value in manifest.settings.items() if values.get(key, value) != value}
    for key, before in changes.items():
        log.warning("From round %d on, %s", last + 1, Change(last + 1, key, before, values[key]))


def log_warnings(run: RunRecord, number: int) -> None:
    for warning in round_status(run, number)["warnings"]:
        log.warning("Round %d: %s", number, warning)
