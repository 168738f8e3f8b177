import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infra.engines.embedded.last_token import PaddedAttention, SparseAttention
from infra.machine import processor
from mcts_core.config import EngineConfig
from mcts_core.modelling import onednn
from tests.support.models import architecture, saved


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    return saved(architecture("llama", hidden_size=256), tiny, tmp_path_factory.mktemp("wide"))


def test_threads_fit_our_cores_and_the_model(tiny, wide, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); os.cpu_count = lambda: 64\n"
    code += "from infra.machine.processor import core_count; print(core_count())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ).stdout == "1\n"
    monkeypatch.setattr(processor, "core_count", lambda: 8)
    assert [processor.thread_count(*given) for given in ((wide,), (wide, 3), (wide, 16), (tiny,))] == [8, 2, 1, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert processor.thread_count(tiny) == 5


@pytest.mark.parametrize(
    ("model", "settings", "instructions", "expected"),
    [
        ("wide", {}, True, "bfloat16"),
        ("wide", {}, False, "auto"),
        ("tiny", {}, True, "auto"),
        ("wide", {"cpu_precision": "float32"}, True, "auto"),
        ("wide", {"precision": "float32"}, True, "float32"),
    ],
)
def test_bfloat16_is_chosen_only_where_it_pays(request, monkeypatch, model, settings, instructions, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(processor, "has_bfloat16", lambda: instructions)
    assert processor.with_cpu_precision(EngineConfig(**settings), request.getfixturevalue(model)).precision == expected


@pytest.mark.parametrize("shape", [(256, 512), (512, 256)])
def test_the_fast_linear_has_the_plain_ones_values_and_gradients(shape, monkeypatch):
    monkeypatch.setattr(onednn, "_outruns_mkl", lambda: True)
    torch.manual_seed(0)
    tensors = [torch.randn(size, requires_grad=True) for size in ((2, 7, shape[1]), shape, shape[:1])]
    fast, plain = (linear(*tensors) for linear in (onednn.linear, torch.nn.functional.linear))
    incoming = torch.randn_like(plain)
    results = [(output, *torch.autograd.grad(output, tensors, incoming)) for output in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", [SparseAttention, PaddedAttention])
@given(st.dictionaries(st.integers(0, 4), st.integers(0, 11), min_size=1), st.sampled_from([None, 1, 5]))
def test_both_ways_to_attend_from_a_last_token_follow_the_formula(kind, positions, window):
    torch.manual_seed(0)
    queries, (keys, values) = 40 * torch.randn(len(positions), 6, 8), torch.randn(2, 5, 2, 12, 8)
    found = kind(list(positions), list(positions.values()), window, 6, keys)(queries, keys, values, 0.7)
    for query, result, (slot, position) in zip(queries, found, positions.items(), strict=True):
        seen = slice(max(0, position + 1 - (window or 12)), position + 1)
        key, value = (states[slot, :, seen].repeat_interleave(3, 0) for states in (keys, values))
        expected = (0.7 * query[:, None] @ key.mT).softmax(-1) @ value
        torch.testing.assert_close(result, expected[:, 0], atol=1e-4, rtol=1e-4)
