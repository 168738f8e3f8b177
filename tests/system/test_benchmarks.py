import json
import subprocess
import sys

import pytest

from benchmarks.learning.contest import share_of_time
from tests.support.needs import ROOT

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
