"""From a round's last update to the engine's first token: through memory, and through the store on this disk."""

import tempfile
import time
from statistics import median

from benchmarks.table import publish
from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra.run import Run
from mcts_core.engine import Sampling

TIMES = 3
SMALL = ["train.objective=sft", "train.sft_source=solutions", "search.problems=2", "data.train.count=100"]
SMALL += ["data.validation_size=2", "data.test_size=0", f"rounds={2 * TIMES}"]


def _seconds(run: Run, number: int, in_memory: bool) -> float:
    perform(run, Stage("pairs", number))
    perform(run, Stage("train", number))
    if in_memory:
        engine = run.engine(number)
    else:
        perform(run, Stage("save", number))
        engine = run.bench.serve(run.record.model(number))
    run.bench.wait(engine.sample(run.prompter.encode("Two and two are"), [Sampling(0, 1, 0)]))
    first_token = time.time()
    [(_, last_update, _)] = run.record.require(number, "train").details["busy"]
    return first_token - last_update


def measure(settings: list[str]) -> dict[str, float]:
    """Medians of rounds that take the two ways in turn."""
    config = load_config("demo", [*SMALL, *settings])
    with tempfile.TemporaryDirectory() as out, Run(out, config) as run, run.writer.advancing():
        perform(run, Stage("prepare"))
        perform(run, Stage("train"))
        run.engine(0)
        times = [_seconds(run, number, in_memory=number % 2 == 0) for number in range(1, config.rounds + 1)]
    return {"handover_seconds": median(times[1::2]), "disk_handover_seconds": median(times[::2])}


if __name__ == "__main__":
    publish(measure([]))
