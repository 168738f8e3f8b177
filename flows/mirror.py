"""Mirroring the store to MLflow: a parent run with curves over rounds, and a child run for each round."""

import json
import logging
import re
from itertools import islice
from typing import Any

from infra.runs.export import text_pairs
from infra.runs.manifest import EXAMPLES
from infra.runs.record import Manifest
from infra.runs.run import Run
from infra.runs.status import round_status
from infra.tracking import CHAMPION, Tracker
from mcts_core.config import flatten
from mcts_core.errors import MctsDpoError
from mcts_core.learning.examples import Bundle

log = logging.getLogger("mcts_dpo")
TABLE_ROWS = 2000  # the store has them all


def mirror(run: Run, state: str = "RUNNING") -> str | None:
    """Log whatever MLflow lacks, and return a link to the run if it has one. An outage only earns a warning."""
    if not run.config.tracking.enabled:
        return None
    try:
        return _Mirror(run).catch_up(state)
    except Exception as error:  # MLflow passes on the errors of HTTP, SQL and artifact libraries alike
        cause = str(error) if isinstance(error, MctsDpoError) else type(error).__name__
        log.warning(
            "MLflow is not up to date (%s). The next round, or the same command again, logs what it lacks", cause
        )
        return None


class _Mirror:
    def __init__(self, run: Run) -> None:
        self.run, self.tracker, self.id = run, Tracker(run.config.tracking), run.header["id"]
        self.runs = self.tracker.runs(self.id)
        self.parent = self.runs.get(self.id) or self.tracker.create_run(self.id, run.name)

    def catch_up(self, state: str) -> str | None:
        run, tracker = self.run, self.tracker
        news = [
            m
            for m in run.manifests.values()
            if self._child(m.round).data.tags.get(f"logged.{m.stage}") != m.fingerprint
        ]
        for manifest in news:
            self._log(manifest)
        self._register_models()
        for number in sorted({manifest.round for manifest in news}):
            child = self._child(number)
            tracker.set_tag(child, "warnings", " ".join(round_status(run, number)["warnings"]) or "none")
            tracker.client.set_terminated(child.info.run_id, "FINISHED" if number in run.rounds else "RUNNING")
        if news:
            self._log_report(max(manifest.round for manifest in news))
        for manifest in news:  # last, so that whatever was cut short is done again
            tracker.set_tag(self._child(manifest.round), f"logged.{manifest.stage}", manifest.fingerprint)
        tracker.set_tag(self.parent, "store", run.address)
        tracker.set_tag(self.parent, "best_round", str(run.best()))
        tracker.client.log_dict(self.parent.info.run_id, run.header["config"], "config.json")
        if state == "RUNNING":
            tracker.client.update_run(self.parent.info.run_id, status=state)
        else:
            tracker.client.set_terminated(self.parent.info.run_id, state)
        return tracker.link(self.parent)

    def _child(self, number: int) -> Any:
        key = f"{self.id}/{number}"
        if key not in self.runs:
            self.runs[key] = self.tracker.create_run(key, f"{self.run.name} round {number}", self.parent.info.run_id)
        return self.runs[key]

    def _log(self, manifest: Manifest) -> None:
        run, tracker, child = self.run, self.tracker, self._child(manifest.round)
        if manifest.stage == "retired":
            tracker.set_tag(child, "model", "removed under flow.keep_models")
            return
        prefix = manifest.stage
        if evaluation := "set" in manifest.details:
            prefix = f"{manifest.details['set']}/{manifest.details['mode']}".removesuffix("/greedy")
        figures = {key.replace(".", "/"): value for key, value in flatten(manifest.summary, f"{prefix}.").items()}
        figures[f"seconds/{prefix}"] = manifest.seconds
        for target in (self.parent, child):
            tracker.log_metrics(target, [(manifest.round, figures)], manifest.time)
            tracker.log_params(target, {} if evaluation else manifest.settings)
        if manifest.stage == "prepare":
            tracker.log_params(self.parent, {"data.fingerprint": manifest.summary["fingerprint"]})
            tracker.client.log_artifact(self.parent.info.run_id, str(run.fetch(manifest, "data/card.json")), "data")
        elif manifest.stage == "pairs" and manifest.summary["pairs"]:
            rows = text_pairs(run.read(Bundle, manifest, EXAMPLES), run.prompter, manifest.round)
            tracker.log_table(child, "pairs.json", list(islice(rows, TABLE_ROWS)))
        elif manifest.stage == "train":
            self._log_training(manifest, child)
        elif evaluation:
            predictions = run.predictions(manifest.round, manifest.stage)[:TABLE_ROWS]
            table = [
                {"question": p.question, "answer": p.answer, "response": p.response.text, "verdict": p.verdict}
                for p in predictions
            ]
            tracker.log_table(child, f"predictions/{prefix.replace('/', '-')}.json", table)

    def _log_training(self, manifest: Manifest, child: Any) -> None:
        self.tracker.set_tag(child, "model", self.run.model_address(manifest.round))
        self.tracker.log_params(child, {"round": manifest.round})
        if manifest.files:
            curve = json.loads(self.run.fetch(manifest, "curve.json").read_text())
            prefix, first = "update" if manifest.round else "warm_start", manifest.details.get("first_update", 0)
            points = [
                (first + i, {f"{prefix}/{name}": v for name, v in figures.items()}) for i, figures in enumerate(curve)
            ]
            for target in (self.parent, child):
                self.tracker.log_metrics(target, points, manifest.time)

    def _register_models(self) -> None:
        run, tracker = self.run, self.tracker
        if (best := run.best()) is None:
            return
        name = re.sub(r"[^\w.-]", "-", f"{run.name}-{self.id[:6]}")
        versions = tracker.versions(name)
        for number in run.rounds:
            if (key := (self._child(number).info.run_id, run.model_address(number))) not in versions:
                versions[key] = tracker.register(name, self._child(number), key[1])
        tracker.client.set_registered_model_alias(
            name, CHAMPION, versions[self._child(best).info.run_id, run.model_address(best)].version
        )

    def _log_report(self, number: int) -> None:
        from tasks.report import render_report

        page = render_report(self.run)
        for target in (self.parent, self._child(number)):
            self.tracker.client.log_text(target.info.run_id, page, "report.html")
