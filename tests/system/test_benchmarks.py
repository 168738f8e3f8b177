import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.finding.curves import Point, lead
from benchmarks.learning import contest
from benchmarks.learning.contest import Contest, share_of_time
from benchmarks.learning.entries import TREE, Bed
from tests.support.needs import ROOT
from tests.support.services import sglang_command

pytestmark = pytest.mark.slow
# What a machine that has only PyTorch and Transformers lacks.
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pydantic", "deepspeed", "prefect", "mlflow", "joblib"]))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("start", "left_out"), [(["-m", "benchmarks.gpu"], 1), (["-c", BARE], 3)], ids=["whole", "bare"]
)
def test_the_gpu_benchmark_passes_on_a_cpu_and_lists_what_it_left_out(start, left_out):
    done = subprocess.run([sys.executable, *start, "--device", "cpu"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    figures = json.loads(done.stdout.splitlines()[-1])
    assert not figures["failed"] and len(figures["left_out"]) == left_out and figures["packed_gradient_error"] > 0


def test_the_share_of_trls_time_counts_from_the_round_after_which_we_stay_ahead():
    starts, peers = [{"test": 10}], [{"test": 15, "seconds": 100}]
    assert share_of_time(starts, [{"timeline": [(10, 16), (20, 14), (30, 15), (40, 18)]}], peers) == 0.3
    assert share_of_time(starts, [{"timeline": [(10, 16), (20, 14)]}], peers) == "not reached"
    assert share_of_time([{"test": 15}], [{"timeline": [(10, 16)]}], peers) == "TRL gained nothing"


def test_a_contest_tunes_on_validation_keeps_only_the_starts_and_resumes(tmp_path, monkeypatch):
    validation = {"4e-06": 11, "1e-05": 12, "3e-05": 14, "0.0001": 13}
    test = {None: 10, "3e-05": 15}  # no other rate may see the test set
    asked = []

    def scripted(recipe, out, overrides, on, **_):
        rate = dict(setting.split("=") for setting in overrides).get("train.learning_rate")
        Path(out).mkdir(exist_ok=True)
        asked.append((on, rate))
        return {on: {"validation": validation, "test": test}[on][rate]}

    monkeypatch.setattr(contest, "train_and_evaluate", scripted)
    for _ in range(2):
        with ThreadPoolExecutor(1) as workers:
            assert Contest(Bed("smoke", (TREE,)), tmp_path, [0, 1, 2], [], workers).hold([TREE], {}) == {"gain": 5}
    assert len(asked) == 3 + 2 * len(validation) + 3
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["start-0", "start-1", "start-2"]


def figures_of(benchmark, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_finding_counts_what_the_greedy_answer_missed_and_samples_nothing_twice(smoke, tmp_path):
    arguments = ["small-sums", "--model", f"{smoke.address}@0", "--count", 40, "--out", tmp_path]
    arguments += ["--set", "search.strategy=repair", "search.judge.kind=outcome"]
    first = figures_of("finding", *arguments)
    assert 0 < first["default: solved"] <= first["missed"] < first["problems"] == 40 and first["newly_sampled"] > 0
    assert figures_of("finding", *arguments) == first | {"newly_sampled": 0}


def test_curves_are_compared_at_equal_tokens():
    ours = [Point(2, 50, 10), Point(3, 150, 18), Point(4, 500, 30)]
    rivals = [[Point(2, 100, 8), Point(3, 200, 16)], [Point(2, 150, 9)]]
    assert lead(ours, rivals) == pytest.approx(18 / 12 - 1) and lead(ours[2:], rivals) is None


def test_a_rival_keeps_to_its_tokens(smoke):
    figures = figures_of(
        "rivals", f"{smoke.address}@0", "search.strategy=repair", "train.objective=tree", "--rounds=2", "--tokens=6000"
    )
    assert figures["sampled_tokens"] == pytest.approx(6000, rel=0.15) and figures["updates"] > 0
    assert figures["pass_at_8"] > figures["test"] > 0


def test_eight_simulated_servers_find_what_one_finds_and_are_faster():
    figures = figures_of("fleet", "--problems", 96)
    assert 0 < figures["one_solved"] == figures["eight_solved"] < 96 and figures["speedup"] > 1


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_the_probe_tells_stale_weights_from_fresh_ones_in_bfloat16(smoke, engine):
    settings = json.dumps({"command": sglang_command()} if engine == "sglang" else {})
    figures = figures_of("probe", "--model", smoke.model(0), "--trials", 20, "--engine", settings)
    assert figures["stale_refused"] == figures["fresh_passed"] == 20 and figures["movement"] < 0.003
