"""The flow that builds a verified practice set."""

from typing import Any

from prefect import flow

from flows.scheduling.logs import attach_logging
from flows.scheduling.stages import as_task
from infra.run import Run
from mcts_core.config import Config, apply_overrides, validate
from mcts_core.config.practice import PracticeConfig
from tasks import practice


@flow(name="mcts-dpo-data-build", persist_result=False)
def build_practice_set(
    pool: str, base: str, out: str, endpoint: str, model: str, count: int, overrides: list[str] | None = None
) -> dict[str, Any]:
    """Add verified code problems to a frozen set, and return the counts at each step.

    Args:
        pool: A source of code problems with reference solutions.
        base: The frozen set to add to: a run, or an earlier build.
        out: Where the new set goes.
        endpoint: An OpenAI-compatible API. Its key is the worker's OPENAI_API_KEY.
        model: The model that writes the tests.
        count: How many problems to add.
        overrides: Settings to change, each as key=value, such as requests_per_minute=100.
    """
    attach_logging()
    given = {"pool": pool, "base": base, "endpoint": endpoint, "model": model, "count": count}
    config = validate(PracticeConfig, apply_overrides(given, overrides or []))
    practice.check_build(config, out)
    report: dict[str, Any] = {}
    with Run(out, Config(model=model, rounds=0)) as run, run.writer.advancing():
        if not run.record.get(0, "prepare"):
            retries = run.config.flow
            candidates = as_task(lambda: practice.select(config, report), "select", "select candidates", retries)
            replies = as_task(
                lambda: practice.ask_for_tests(run, config, candidates, report), "ask", "ask for tests", retries
            )
            added = as_task(lambda: practice.verify(config, candidates, replies, report), "verify", "verify", retries)
            as_task(lambda: practice.freeze(run, config, added, report), "freeze", "freeze", retries)
        return dict(run.record.summary(0, "prepare")["practice"])
