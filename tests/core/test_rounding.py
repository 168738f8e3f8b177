import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mcts_core.modelling.rounding import unbiased_bfloat16


@given(st.floats(-4, 4, width=32).filter(lambda weight: abs(weight) > 1e-6))
def test_a_weight_goes_to_a_neighbour_and_is_right_on_average(weight):
    rounded, gap = unbiased_bfloat16(torch.full((100, 200), weight), "a", 0), abs(weight) / 128
    assert float((rounded.float() - weight).abs().max()) <= gap
    assert float(rounded.double().mean()) == pytest.approx(weight, abs=gap / 50)
    assert unbiased_bfloat16(rounded.float(), "b", 1).equal(rounded)
