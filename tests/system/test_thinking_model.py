"""A scripted thinking model, whose template opens the block, from search to export."""

import json
from collections import Counter

import pytest

from mcts_core.config import Source
from mcts_core.learning import given
from mcts_core.learning.preferences import read_pairs
from mcts_core.problems.files.rows import Row
from tests.support.learning import assert_learned, examples
from tests.support.models import architecture
from tests.support.runs import do, lines, opened
from tests.support.scripted import WeightedEngine
from tests.support.thinker import thinking_prompter

pytestmark = pytest.mark.slow
QUESTION = "What is 3+4?"
RIGHT = "Maybe the answer is 6.\nQuestion: is it?\nNo, more.\n</think>\n\nIt is 7."
WRONG = "Maybe the answer is 7.\nNo, less.\n</think>\n\nIt is 6."
UNCLOSED = "The answer is 7."
ANSWERS = {WRONG: 0.45, UNCLOSED: 0.4, f"{RIGHT}\nQuestion: and 1+1?": 0.15}
STRATEGIES = {
    "repair": ["search.strategy=repair", "search.judge={kind: outcome}"],
    "sample": ["search.strategy=sample", "search.leaves=24", "search.judge={kind: outcome}"],
    "puct": ["search.root_breadth=24", "search.depth=6", "search.iterations=8"],
}


@pytest.fixture
def thinker(tiny, tmp_path):
    prompter = thinking_prompter(tiny)
    architecture("qwen3", vocab_size=len(prompter.tokenizer)).save_pretrained(tmp_path / "model")
    prompter.tokenizer.save_pretrained(tmp_path / "model")
    return prompter


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_right_text_is_at_each_point(thinker, tmp_path, cli, monkeypatch, strategy):
    (tmp_path / "one.jsonl").write_text(json.dumps({"question": QUESTION, "answer": "7"}))
    settings = [f"model={tmp_path}/model", f"data.train={tmp_path}/one.jsonl", "warm_start.problems=0"]
    settings += ["prompt.template=null", "prompt.response_tokens=128", "train.learning_rate=1e-3"]
    prompt = thinker.conversation([{"role": "user", "content": QUESTION}])
    with opened(tmp_path / "run", *settings, *STRATEGIES[strategy]) as run:
        monkeypatch.setattr(run, "engine", lambda _: WeightedEngine(thinker, prompt, ANSWERS))
        do(run, 0, "prepare", "train")
        do(run, 1, "search", "pairs", "train")
        [tree] = run.record.trees(1)
        verdicts = {thinker.decode(tree.response(node)).strip(): node.verdict for node in tree.nodes if node.verdict}
        assert verdicts == {RIGHT: "correct", WRONG: "wrong", UNCLOSED: "no_answer"}
        [bundle] = examples(run.record, 1)
        assert bundle.pairs and all(RIGHT.startswith(thinker.decode(p.prefix + p.chosen).strip()) for p in bundle.pairs)
        assert_learned(run.record)

    cli("export", tmp_path / "run", "--pairs", tmp_path / "pairs.jsonl", "--steps")
    rows = lines((tmp_path / "pairs.jsonl").read_text())
    for row, pair in zip(rows, bundle.pairs, strict=True):
        assert (row["prompt"] + row["chosen"]).count("<think>") == 1
        [back] = read_back(row, thinker)
        assert (back.prompt, back.pairs[0].chosen) == (bundle.prompt + pair.prefix, pair.chosen)
        assert back.pairs[0].rejected == pair.rejected


def read_back(values, prompter):
    return given.encode_pairs(
        read_pairs(
            Row("pairs", {key.replace("_", ""): value for key, value in values.items()}), Source(source="pairs")
        ),
        prompter,
        Counter(),
    )


def test_given_pairs_that_open_the_block_themselves_do_not_open_it_twice(thinker):
    def turn(content):
        return [{"role": "assistant", "content": content}]

    row = {"prompt": QUESTION, "chosen": turn("<think>\nAdd.</think>7"), "rejected": turn("6")}
    [bundle] = read_back(row, thinker)
    chosen, rejected = (
        thinker.decode(bundle.prompt + side) for side in (bundle.pairs[0].chosen, bundle.pairs[0].rejected)
    )
    assert chosen.endswith("assistant: <think>\nAdd.</think>7") and rejected.endswith("<think>\n</think>\n\n6")
