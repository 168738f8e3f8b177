import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mcts_core.modelling.rounding import dithered


@given(st.floats(-4, 4, width=32).filter(lambda weight: abs(weight) > 1e-6))
def test_a_weight_goes_to_a_neighbour_and_is_right_on_average(weight):
    rounded, gap = dithered(torch.full((100, 200), weight), "a", 0).bfloat16(), abs(weight) / 128
    assert float((rounded.float() - weight).abs().max()) <= gap
    assert float(rounded.double().mean()) == pytest.approx(weight, abs=gap / 50)


@given(st.floats(-4, 4, width=32))
def test_a_weight_that_has_not_changed_rounds_to_itself(weight):
    weights = torch.full((200, 100), weight).bfloat16().T
    assert dithered(weights, "a", 0).bfloat16().equal(weights)
