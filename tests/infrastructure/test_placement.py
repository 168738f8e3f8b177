"""Sharing out machines that are only described."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from flows.recipes.configuring import load_config
from infra.engines import takes_adapters
from infra.machine import footprint
from infra.machine.devices import Machine
from infra.machine.placement import Placement
from mcts_core.errors import UserError

GIGABYTE = 1 << 30
SIZES = {
    "1B": {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192},
    "7B": {},
    "65B": {"hidden_size": 8192, "num_hidden_layers": 80, "intermediate_size": 22016, "num_attention_heads": 64},
}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    shapes = {}
    for name, sizes in SIZES.items():
        transformers.LlamaConfig(**sizes).save_pretrained(root / name)
        shapes[name] = footprint.Shape.of(root / name)

    def place(model, gpus, *settings, free=80, judges=()):
        machine = Machine([f"GPU-{n}" for n in range(gpus)], 80 * GIGABYTE, free * GIGABYTE)
        made = Placement(load_config(None, ["model=m", *settings]), machine, root / model, [root / j for j in judges])
        vars(made)["shape"] = shapes[model]
        return made

    return place


def flags(slot):
    return " ".join(slot.flags)


def test_every_gpu_gets_a_server_or_a_part_of_one(place):
    assert [list(slot.gpus) for slot in place("7B", 3).slots] == [["GPU-0"], ["GPU-1"], ["GPU-2"]]
    large = place("65B", 8).slots
    assert [len(slot.gpus) for slot in large] == [4, 4] and flags(large[1]) == "--tp-size 4 --enable-memory-saver"
    assert [len(slot.gpus) for slot in place("7B", 8, "engine.arguments=[--tp-size=2]").slots] == [2] * 4
    assert [len(slot.gpus) for slot in place("7B", 8, "engine.arguments=[--dp-size, 8]").slots] == [8]
    with pytest.raises(UserError, match="do not fit on 2"):
        assert place("7B", 2, "engine.servers=3").slots


def test_a_trainer_that_cannot_move_out_of_a_shared_gpu_ends():
    def ends(*settings):
        return Placement(load_config(None, ["model=m", *settings]), Machine(["0"], 1, 1), None).trainer_must_end

    assert (
        ends("trainer.zero=3") and not ends("trainer.zero=2") and not ends("trainer.zero=3", "engine.share_gpu=false")
    )


def test_a_judges_memory_is_set_aside_on_its_gpu_alone(place):
    first, second = place("1B", 2, judges=["7B"]).slots
    share = float(flags(first).partition("--mem-fraction-static ")[2])
    assert 13 < (0.85 - share) * 80 < 17 and "--mem-fraction-static" not in second.flags
    assert place("1B", 1).engine.batch_mb - place("1B", 1, judges=["7B"]).engine.batch_mb > 8000


def test_under_overlap_the_two_sides_get_their_own_gpus_or_their_own_memory(place):
    apart = place("1B", 4, "search.sampling=overlapped")
    assert (apart.engine_gpus, apart.trainer_gpus) == (["GPU-0", "GPU-1"], ["GPU-2", "GPU-3"])
    assert apart.trainer.ranks == 2 and not apart.take_turns and flags(apart.slots[0]) == ""
    assert len(place("1B", 4, "search.sampling=overlapped", "trainer.ranks=1").slots) == 3
    [slot] = place("1B", 1, "search.sampling=overlapped").slots
    assert 0.4 < float(slot.flags[-1]) < 0.6 and "--enable-memory-saver" not in slot.flags


@given(st.integers(36, 80), st.sampled_from([("1B", 0), ("7B", 16)]))
def test_sizes_fill_the_free_memory_and_never_pass_it(place, free, model):
    placed = place(model[0], 1, f"train.lora.rank={model[1]}", "prompt.max_tokens=1024", free=free)
    config = placed.config.model_copy(update={"engine": placed.engine, "trainer": placed.trainer})
    assert footprint.total(footprint.training(placed.shape, config, "cuda", 1, True)) < free * GIGABYTE
    budgets = (placed.engine.batch_mb + placed.engine.cache_mb) << 20
    assert 0.7 * free * GIGABYTE < budgets + 2 * placed.shape.parameters < 0.85 * free * GIGABYTE


def test_what_is_set_stays_and_more_memory_gives_longer_rows(place):
    assert place("1B", 1, free=40).trainer.row_tokens < place("1B", 1).trainer.row_tokens
    chosen = place("1B", 1, "trainer.row_tokens=100", "engine.cache_mb=0")
    assert (chosen.trainer.row_tokens, chosen.engine.cache_mb) == (100, 0)


def test_activations_are_recomputed_only_where_memory_needs_it(place):
    def recomputes(*settings):
        return place("7B", 1, "train.lora.rank=8", *settings).trainer.gradient_checkpointing

    assert recomputes("prompt.max_tokens=4096") is False and recomputes("prompt.max_tokens=16000") is True
    assert recomputes("trainer.gradient_checkpointing=true")


def test_a_pools_kept_servers_give_up_their_memory_and_serve_only_a_run_that_would_start_the_same(place):
    on_pools = place("1B", 2, "search.sampling=overlapped", "flow.pools={search: gpu, train: gpu}")
    assert flags(on_pools.slots[0]) == "--enable-memory-saver" and on_pools.kind == place("1B", 2, free=70).kind
    others = [place("1B", 2, judges=["7B"]), place("1B", 2, judges=["1B"]), place("1B", 2, "engine.share_gpu=false")]
    assert len({each.kind for each in (on_pools, *others)}) == 4


@pytest.mark.parametrize("arguments", ["[]", "[--dp-size, 2]", "[--tp-size, 2]"])
def test_only_a_server_on_one_gpu_is_given_adapters(place, arguments):
    settings = ["engine.kind=sglang", "train.lora.rank=8", f"engine.arguments={arguments}"]
    assert takes_adapters(place("1B", 2, *settings)) == (arguments == "[]")
