import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import learning
from benchmarks.learning.contest import Contest
from benchmarks.learning.entries import BEDS, METHODS, TREE
from benchmarks.table import publish
from infra.machine import processor


def main() -> None:
    parser = argparse.ArgumentParser(description=learning.__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--beds", nargs="+", choices=BEDS, help="by default `real` with --data, else the made-up ones")
    parser.add_argument("--methods", type=json.loads, default=list(METHODS), help="a JSON list")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default the bed's three or five")
    parser.add_argument(
        "--rates", type=json.loads, default={}, help="a JSON object: methods' rates, in place of tuning"
    )
    parser.add_argument("--jobs", type=int, default=processor.core_count(), help="runs side by side")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes for every method")
    options = parser.parse_args()
    if unknown := {*options.methods, *options.rates} - METHODS.keys():
        parser.error(f"no method is called {min(unknown)!r}; choose from {json.dumps(list(METHODS))}")
    beds = options.beds or (["real"] if options.data else ["short", "long"])
    if "real" in beds and not options.data:
        parser.error("the bed `real` needs --data")
    os.environ["OMP_NUM_THREADS"] = "1"  # for every side; runs side by side make more of the cores
    figures = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as workers:
        for name in sorted(beds, key="real".__eq__):  # so that the share of TRL's time comes last
            bed = BEDS[name]
            settings = [setting.format(data=options.data and options.data.absolute()) for setting in bed.settings]
            seeds = list(options.seeds or bed.seeds)
            contest = Contest(bed, options.out.absolute() / name, seeds, [*settings, *options.set], workers)
            found = contest.hold([n for n in bed.methods if n == TREE or n in options.methods], options.rates)
            figures |= {key if name == "short" else f"{name}_{key}": figure for key, figure in found.items()}
    publish(figures)


if __name__ == "__main__":
    main()
