"""TRL is the oracle: the same rows, tools, environments, rewards and turns give the same ids, arguments and rewards.

The differences that stay are in the table of docs/rewards.md, and no case here meets one.
"""

import json
import pickle
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from flows.recipes.configuring import load_config
from infra.workbench import Workbench
from mcts_core.environment import Call
from mcts_core.text import tools
from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import opened_by
from mcts_core.text.turns import Turns
from tests.support import for_trl
from tests.support.oracle import by_trl, by_us, trainer_for
from tests.support.templates import tokenizer_with

pytestmark = pytest.mark.slow
FILE = for_trl.__file__
TEXTS = st.sampled_from(["What is 2 + 2?", " spaces \n", "two\r\nlines", "é ✓", "Pick (A) one or (B) two", "#### 4"])
EARLIER = st.lists(st.tuples(TEXTS, TEXTS), max_size=1)
COLUMNS = st.fixed_dictionaries(
    {"start": st.integers(0, 3), "opening": st.sampled_from([None, "", " Count on."])},
    optional={
        "question": TEXTS,
        "context": TEXTS,
        "choices": st.just(["x", "y"]),
        "answer": st.sampled_from(["A", "4", 4, None, "so #### 4"]),
        "Extra Info": st.just({"nested": [1.5, None]}),
    },
)
CALLS = st.sampled_from(
    [
        *(Call("rows", {"table": table}) for table in ("a", "b", "c")),
        Call("rows", {"table": "a", "limit": 1}),
        Call("rows"),
        Call("add", {"amount": 2}),
        Call("add", {"amount": 1, "other": "x"}),
        Call("absent"),
    ]
)
TURNS = st.lists(st.one_of(st.lists(CALLS, min_size=1, max_size=2), st.just([Call("look", {"key": "k"})])), max_size=3)
SETUPS = {
    "text": ("qwen2_5", [], None),
    "chat": ("qwen2_5", [], None),
    "tools": ("qwen2_5", ["rows", "look"], None),
    "an environment": ("qwen3", ["look"], "Scored"),
    "several environments": ("qwen3_5_think", ["look"], "BY_NAME"),
    "another family": ("glm4moe", ["look"], "Counter"),
}


@pytest.fixture(scope="module", params=SETUPS)
def sides(request, tmp_path_factory):
    template, functions, factory = SETUPS[request.param]
    rewards = ["everything", "when_even", *(["state"] if factory else [])]
    weights = [0.5, 2, -1][: len(rewards)]
    given = {
        "grading.function": [f"{FILE}:{name}" for name in rewards],
        "grading.weights": weights,
        "environment.tools": [f"{FILE}:{name}" for name in functions],
        "environment.factory": factory and f"{FILE}:{factory}",
        "prompt.template": "{question}" if request.param == "text" else None,
    }
    fixed = ["model=tiny", "search.strategy=sample", "search.leaves=1", "prompt.max_tokens=9000"]
    config = load_config(None, [*fixed, *(f"{key}={json.dumps(value)}" for key, value in given.items())])
    with pytest.MonkeyPatch.context() as patch, Workbench(config) as bench:
        patch.setenv("REWARD_LOG", str(log := tmp_path_factory.mktemp("oracle") / "log"))
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        parts = {"tools": [getattr(for_trl, name) for name in functions] or None}
        parts["environment_factory"] = factory and getattr(for_trl, factory)
        trainer = trainer_for(template, [getattr(for_trl, name) for name in rewards], weights, **parts)
        yield request.param, trainer, bench, tokenizer_with(template), log


@settings(max_examples=40)
@given(
    asked=st.tuples(st.none() | TEXTS | st.just(""), EARLIER, TEXTS),
    columns=COLUMNS,
    calls=TURNS,
    said=TEXTS,
    thinks=st.booleans(),
    limits=st.tuples(st.sampled_from([5, 130, 220, 3000, 3000]), st.sampled_from([2, 3, 8])),
)
def test_prompts_arguments_and_rewards_are_trls(sides, asked, columns, calls, said, thinks, limits):
    kind, trainer, bench, tokenizer, log = sides
    system, earlier, question = asked
    earlier = [] if trainer.chat_template else earlier  # TRL's template for training writes them otherwise
    messages = [("system", system)] * (system is not None)
    messages += [
        *(turn for pair in earlier for turn in zip(("user", "assistant"), pair, strict=True)),
        ("user", question),
    ]
    row = columns | {"prompt": question if kind == "text" else [{"role": r, "content": c} for r, c in messages]}
    row |= {"environment": sorted(for_trl.BY_NAME)[row["start"] % 2]} if kind == "several environments" else {}

    prompter = Prompter(tokenizer, bench.config.prompt, tokenizer.convert_tokens_to_ids(tokenizer.extra_special_tokens))
    opening = "" if opened_by(prompter.generation_prompt) else "<think>"
    thought = f"{opening}\nHm.\n</think>\n\n" if thinks or not opening else ""
    turns = [Turns(prompter).written(tools.calling(each)) for each in calls if bench.environment]
    turns.append(prompter.response(thought + said))

    our_ids, our_reward, tree = by_us(bench, tokenizer, row, turns, *limits)
    our_arguments, [last] = pickle.loads(log.read_bytes()), tree.leaves()
    is_cut_in_a_call = len(our_ids) < len(turns) and re.search("<tool_call>|</(?!think)|}\\s*$", last.text)
    assume(not (last.is_broken_off and is_cut_in_a_call))
    their_ids, their_reward = by_trl(trainer, row, turns, *limits)
    assert list(map(tokenizer.decode, our_ids)) == list(map(tokenizer.decode, their_ids[: len(our_ids)]))
    assert our_ids == their_ids[: len(our_ids)] and len(their_ids) - len(our_ids) <= last.is_cut_off
    assert our_arguments == pickle.loads(log.read_bytes())
    assert our_reward == pytest.approx(their_reward)
