from types import SimpleNamespace

import pytest

from infra.runs.views.pace import pace


def record_of(**stages):
    """Each stage as its start, its end, when its command began, and its busy spans."""
    manifests = {
        name: SimpleNamespace(
            round=1, stage=name, time=end, seconds=end - start, details={"taken_at": taken, "busy": busy}
        )
        for name, (start, end, taken, *busy) in stages.items()
    }
    return SimpleNamespace(
        manifests=manifests, get=lambda _, name: manifests.get(name), summary=lambda *_: {"sampled_tokens": 1000}
    )


def test_pauses_within_and_between_stages_are_idle():
    figures = pace(record_of(search=(0, 10, 0, [0, 10, 8]), train=(12, 20, 0, [13, 19, 6])), 1)
    assert figures == pytest.approx({"seconds": 20, "tokens_per_second": 50, "idle_share": 0.3})


def test_another_rounds_work_fills_a_pause():
    stages = {"search": (0, 10, 0, [0, 10, 10]), "train": (15, 20, 0, [15, 20, 5])}
    assert pace(record_of(**stages), 1)["idle_share"] == pytest.approx(0.25)
    assert pace(record_of(**stages, other=(5, 16, 0, [5, 16, 11])), 1)["idle_share"] == 0


def test_the_time_between_two_commands_does_not_count():
    figures = pace(record_of(search=(0, 10, 0, [0, 10, 10]), train=(901, 911, 900, [901, 911, 10])), 1)
    assert (figures["seconds"], figures["idle_share"]) == (20, 0)
    assert pace(record_of(search=(0, 10, 0)), 1) == {}
