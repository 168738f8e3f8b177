"""Mirroring the store to MLflow: a parent run with curves over rounds, and a child run for each round."""

import json
import logging
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import PurePath
from typing import Any

from prefect.runtime import flow_run

from flows.publishing.metrics import flattened, metrics_of, prefix_of
from flows.publishing.registry import Registry, model_name, stored_address
from infra.runs.manifest import EXAMPLES, Manifest
from infra.runs.record import RunRecord
from infra.runs.views.history import notes_by_round
from infra.runs.views.status import round_status
from infra.runs.writing.fingerprints import work_of
from infra.tracking.client import STORE_TAG, Tracker, describe_failure, owner_of
from mcts_core.config.readers import read_by
from mcts_core.errors import MctsDpoError
from mcts_core.evaluation.summary import measure
from mcts_core.learning.examples import ExampleGroup
from mcts_core.learning.text_pairs import text_pairs
from mcts_core.problems.splits import GUARD, TRAIN, VALIDATION

log = logging.getLogger("mcts_dpo")
TABLE_ROWS = 2000  # the store has them all
TAG_CHARS = 4000
NOT_STORED = "not stored; `mcts-dpo export` makes it"


registered: dict[str, str] = {}  # the name of each run's model, while MLflow is up to date with it
_refused: set[str] = set()  # the runs that MLflow has turned away. Each is tried again only as its command ends.


def mirror(run: RunRecord, state: str = "RUNNING") -> str | None:
    """Log whatever MLflow lacks, and return a link to the run if it has one. A failure only earns a warning."""
    if not run.config.tracking.enabled or (state == "RUNNING" and run.address in _refused):
        return None
    _refused.discard(run.address)
    registered.pop(run.address, None)
    try:
        mirrored = _Mirror(run)
        link = mirrored.catch_up(state)
        registered[run.address] = mirrored.model
        return link
    except Exception as error:  # MLflow passes on the errors of HTTP, SQL and artifact libraries alike
        cause, refused = describe_failure(error)
    if not refused:
        log.warning(
            "MLflow is not up to date (%s). The next round, or the same command again, logs what it lacks", cause
        )
    else:
        log.warning("MLflow refused the run: %s. Once that is mended, the same command logs what it lacks", cause)
        if state == "RUNNING":
            _refused.add(run.address)
    return None


def publish_champion(run: RunRecord) -> tuple[str, Any]:
    """Bring the registry up to date with a champion that was chosen by hand. Returns the name, and its champion."""
    try:
        mirrored = _Mirror(run)
        registry = mirrored.registry()
        registry.update()
        if run.config.tracking.upload_champion:
            registry.upload_champion()
        return mirrored.model, mirrored.tracker.champion(mirrored.model)
    except Exception as error:
        cause = describe_failure(error)[0]
    raise MctsDpoError(f"MLflow may still have the old champion ({cause}); run this command again")


class _Mirror:
    """One run's counterparts in MLflow."""

    def __init__(self, run: RunRecord) -> None:
        self.run, self.tracker = run, Tracker(run.config.tracking)
        identity = self.tracker.identity(run.header, run.address)
        self.id, self.model = owner_of(identity, run.header), model_name(run, identity)
        self.runs = self.tracker.runs(identity)
        for key in [key for key in self.runs if key.partition("/")[0] != self.id]:  # from before a `redo`
            self.tracker.client.delete_run(self.runs.pop(key).info.run_id)
        self.parent = self.runs.get(self.id) or self.tracker.create_run(
            self.id, run.name, {STORE_TAG: run.address}, run.header["created"]
        )

    def catch_up(self, state: str) -> str | None:
        run, tracker = self.run, self.tracker
        self._describe()
        news = [
            m
            for m in run.manifests.values()
            if self._child(m.round).data.tags.get(f"logged.{m.stage}") != m.fingerprint
        ]
        for manifest in news:
            self._log(manifest)
        registry = self.registry()
        for number, child in registry.children.items():
            tracker.set_tag(child, "model", stored_address(run, number) or NOT_STORED)
        registry.update()
        self._log_changes()
        for number in sorted({manifest.round for manifest in news}):
            child = self._child(number)
            tracker.set_tag(child, "warnings", " ".join(round_status(run, number)["warnings"]) or "none")
            tracker.end(
                child, "FINISHED" if number in run.rounds else "RUNNING", sum(m.seconds for m in self._of(number))
            )
        if news:
            self._log_best()
        if news or (run.manifests and state != "RUNNING"):  # the report opens with the run's state
            self._log_report({manifest.round for manifest in news if manifest.is_evaluation and manifest.round})
        for manifest in news:  # last, so that whatever was cut short is done again
            tracker.set_tag(self._child(manifest.round), f"logged.{manifest.stage}", manifest.fingerprint)
        tracker.log_text(self.parent, "config.json", json.dumps(run.shown_config, indent=1))
        tracker.end(self.parent, state, sum(manifest.seconds for manifest in run.manifests.values()))
        if state != "RUNNING" and run.config.tracking.upload_champion:  # last, since it is the likeliest to fail
            registry.upload_champion()
        return tracker.link(self.parent)

    def registry(self) -> Registry:
        return Registry(self.run, self.tracker, self.model, {number: self._child(number) for number in self.run.rounds})

    def _log_changes(self) -> None:
        """Tag each round with which a setting or the training set changed. The parent's parameters stay the first."""
        notes = {number: "; ".join(found)[:TAG_CHARS] for number, found in notes_by_round(self.run).items()}
        for number, text in notes.items():
            self.tracker.set_tag(self._child(number), "changed", text)
        if notes:
            text = "\n".join(f"From round {number}: {text}" for number, text in notes.items())
            self.tracker.set_tag(self.parent, "changes", text[-TAG_CHARS:])

    def _describe(self) -> None:
        """Tag the parent with what may change, which a parameter cannot."""
        run, origin = self.run, self.run.header.get("fork")
        tags = {
            "best_round": run.best(),
            "rounds": run.config.rounds,
            "version": version("mcts-dpo"),
        }
        tags["hardware"] = "; ".join(sorted({m.details.get("hardware", "") for m in run.manifests.values()} - {""}))
        tags |= {"prefect.flow_run": flow_run.id, "model": self.model, "sweep": run.header.get("sweep")}
        if origin:
            tags |= {"forked_from": f"{origin['run']}@{origin['round']}", "forked_from.id": origin["id"]}
        for key, value in tags.items():
            if value not in (None, ""):
                self.tracker.set_tag(self.parent, key, str(value))

    def _log_best(self) -> None:
        """The best round's figures under one name, by which runs can be ranked. Until it is tested, it has no test."""
        run, figures = self.run, dict[str, Any]()
        if (best := run.best()) is not None:
            for name, manifest in run.evaluations(best).items():
                headline = {key: value for key, value in manifest.summary.items() if not isinstance(value, dict)}
                figures |= flattened(headline, "best", *name.split("/"))
                for source, part in manifest.summary.get("by_source", {}).items():
                    figures |= flattened({measure(part): part[measure(part)]}, "best", *name.split("/"), source)
            figures |= {"best/round": best, "rounds": run.rounds[-1]}
            figures["sampled_tokens"] = sum(run.summary(n, "search").get("sampled_tokens", 0) for n in run.rounds)
            self.tracker.log_metrics(
                self.parent, [(run.rounds[-1], figures)], max(m.time for m in run.manifests.values())
            )

    def _of(self, number: int) -> list[Manifest]:
        return [manifest for manifest in self.run.manifests.values() if manifest.round == number]

    def _child(self, number: int) -> Any:
        key, name = f"{self.id}/{number}", f"{self.run.name} round {number}"
        if key not in self.runs:
            started = min(manifest.time - manifest.seconds for manifest in self._of(number))
            self.runs[key] = self.tracker.create_run(
                key, name, {"mlflow.parentRunId": self.parent.info.run_id}, started
            )
        return self.runs[key]

    def _log(self, manifest: Manifest) -> None:
        run, tracker, child = self.run, self.tracker, self._child(manifest.round)
        if manifest.stage == "retired":
            return
        evaluation, figures = manifest.is_evaluation, metrics_of(run, manifest)
        for target in (self.parent, child):
            tracker.log_metrics(target, [(manifest.round, figures)], manifest.time)
        settings, origin = {} if evaluation else manifest.settings, run.header.get("fork")
        tracker.log_params(child, settings)
        if origin and manifest.round < origin["round"]:  # the parent shows the fork's own settings
            settings = read_by(run.config, work_of(manifest.round, manifest.stage)) if settings else {}
        tracker.log_params(self.parent, settings)
        if manifest.stage == "prepare":
            self._log_data(manifest)
        elif manifest.stage == "pairs":
            self._log_examples(manifest, child)
        elif manifest.stage == "train":
            self._log_training(manifest, child)
        elif evaluation:
            predictions = run.predictions(manifest.round, manifest.stage)[:TABLE_ROWS]
            table = [
                {"question": p.question, "answer": p.answer, "response": p.response.text, "verdict": p.verdict}
                | ({"reward": p.reward} if "reward" in manifest.summary else {})
                for p in predictions
            ]
            tracker.log_table(child, f"predictions/{prefix_of(manifest).replace('/', '-')}.json", table)

    def _log_examples(self, manifest: Manifest, child: Any) -> None:
        """Log a table of what the round trains on: its pairs, or the answers that it learns from."""
        rows: Iterator[dict[str, Any]]
        if manifest.summary["pairs"]:
            groups = self.run.read(ExampleGroup, manifest, EXAMPLES)
            rows = text_pairs(groups, self.run.prompter(), manifest.round)
            self.tracker.log_table(child, "pairs.json", list(islice(rows, TABLE_ROWS)))
        if manifest.summary["traces"]:
            groups, decode = self.run.read(ExampleGroup, manifest, EXAMPLES), self.run.prompter().decode
            rows = (
                {
                    "prompt": decode(group.prompt),
                    "before": decode(trace.prefix),
                    "trained_on": decode(trace.tokens),
                    "weight": trace.weight,
                    "count": trace.count,
                }
                for group in groups
                for trace in group.traces
            )
            self.tracker.log_table(child, "trained_on.json", list(islice(rows, TABLE_ROWS)))

    def _log_data(self, manifest: Manifest) -> None:
        card, data = self.run.fetch(manifest, "data/card.json").read_text("utf-8"), self.run.config.data
        self.tracker.log_params(self.parent, {"data.fingerprint": manifest.summary["fingerprint"]})
        self.tracker.log_text(self.parent, "data/card.json", card)
        sets = {}
        for use, checksum in json.loads(card)["checksums"].items():
            given = {TRAIN: data.train, VALIDATION: data.validation, GUARD: data.guard}.get(
                use, data.test
            ) or data.train
            sets[use] = (f"{', '.join(each.name or PurePath(each.source).name for each in given)} ({use})", checksum)
        self.tracker.log_datasets(self.parent, sets, self.run.address)

    def _log_training(self, manifest: Manifest, child: Any) -> None:
        self.tracker.log_params(child, {"round": manifest.round})
        if manifest.files:
            curve = json.loads(self.run.fetch(manifest, "curve.json").read_text())
            prefix, first = "update" if manifest.round else "warm_start", manifest.details.get("first_update", 0)
            points = [
                (first + i, {f"{prefix}/{name}": v for name, v in figures.items()}) for i, figures in enumerate(curve)
            ]
            for target in (self.parent, child):
                self.tracker.log_metrics(target, points, manifest.time)

    def _log_report(self, evaluated: set[int]) -> None:
        """Log the report to the parent, and to the latest round and the last few that have just been evaluated."""
        from tasks.report import render_report

        page = render_report(self.run)
        latest = max(manifest.round for manifest in self.run.manifests.values())
        for target in (self.parent, *map(self._child, {latest, *sorted(evaluated)[-3:]})):
            self.tracker.log_text(target, "report.html", page)
