"""One whole round of a real model on real problems, through the command: where its time goes."""

import argparse
import tempfile
import time

from benchmarks import handover
from benchmarks.measuring import GSM8K, run_command
from benchmarks.table import publish
from infra.runs.record import RunRecord
from infra.runs.views.pace import pace

SIZES = ["rounds=1", "search.problems=24", "data.validation_size=16", "data.test_size=0", "prompt.max_tokens=768"]
SIZES += ["prompt.response_tokens=160"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K)
    parser.add_argument("settings", nargs="*", help="changes to the `demo` recipe, each as key=value")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run_command("run", "demo", "--out", out, f"data.train={options.data}", *SIZES, *options.settings)
        whole, record = time.perf_counter() - started, RunRecord(out)
    idle = pace(record, 1)["idle_share"]
    stages = {m.stage.partition("-")[0]: m.seconds for m in record.manifests.values() if m.round == 1}
    figures: dict[str, object] = {f"{name}_seconds": stages[name] for name in ("search", "pairs", "train", "eval")}
    figures |= {"round_seconds": sum(stages.values()), "command_seconds": whole}
    figures |= {"sampled_tokens": record.summary(1, "search")["sampled_tokens"]}
    figures |= {"pairs": record.summary(1, "pairs")["pairs"], "positions": record.summary(1, "train")["positions"]}
    publish(figures | {"idle_share": idle} | handover.measure(options.settings))


if __name__ == "__main__":
    main()
