"""The forms that public sets have today. The files imitate their schemas, with made-up rows."""

import base64
import json
import os
import pickle
import threading
import zlib
from collections import Counter

import pytest

from flows.recipes.configuring import load_config
from infra.data import sources
from mcts_core import Problem, UserError
from mcts_core.config import Source
from mcts_core.learning.given import encode_pairs
from mcts_core.learning.preferences import read_pairs
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.overlap import HeldOut
from tests.support.needs import ROOT
from tests.support.runs import lines

CASES = ROOT / "tests/data/cases"
EXPECTED = json.loads((CASES / "files/expected.json").read_text())
ASKED = "A ferry carries 14 cars on each of 6 trips. How many cars does it carry?"
WORKED = "Six trips of 14 cars make $6 \\cdot 14 = 84$."
USER, WHOLE = {"role": "user", "content": ASKED}, f"{WORKED} The answer is 84."
THOUGHT = f"<think>\n{WORKED}\n</think>\n\nThe answer is 84."
PAIRS = {
    "input-column.jsonl": ([USER], "The answer is 84."),
    "instruction-column.jsonl": ([USER], "The answer is 84."),
    "multi-turn-completion.jsonl": (
        [USER, {"role": "assistant", "content": "Shall I show the steps?"}, {"role": "user", "content": "Yes."}],
        WHOLE,
    ),
    "orca-system.jsonl": ([{"role": "system", "content": "Reply in one line."}, USER], WHOLE),
    "reasoning-content.jsonl": ([USER], THOUGHT),
    "think.jsonl": ([USER], THOUGHT),
    "step-dpo.parquet": ([USER], f" {WORKED}"),
    "llamafactory-sharegpt.json": ([USER], WHOLE),
    "content-parts.jsonl": ([USER], WHOLE),
}


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return list(sources.problems(Source(source=str(file))))

    return read


@pytest.mark.parametrize("name", EXPECTED)
def test_sets_load_with_no_settings(name):
    wanted = EXPECTED[name]
    source = Source(source=str(CASES / "files" / name), index_from=0 if "or_refusal" in wanted else None)
    first, *rest = sources.problems(source)
    answer = first.choices["ABCDE".index(first.answer)] if first.choices else first.answer
    assert (first.kind, 1 + len(rest), answer) == (wanted["kind"], wanted["count"], wanted.get("answer", ""))
    assert first.question.startswith(wanted["question"])


@pytest.mark.parametrize("name", PAIRS)
def test_preference_files_lose_nothing(cli, name):
    first = lines(cli("data", "show", CASES / f"pairs/pref-{name}").out)[0]
    assert (first["prompt"], first["chosen"]) == PAIRS[name]
    steps = (["Step 1: note the given numbers.\nStep 2:"], [False, False]) if "step" in name else ([], [True, True])
    assert (first["before"], first["finished"]) == steps


SIDES, REPLY = {"chosen": "yes", "rejected": "no"}, {"role": "assistant", "content": "Well,"}


@pytest.mark.parametrize(
    ("row", "turns", "before"),
    [
        ({"prompt": "Add.", "input": "1, 2"}, ["Add.\n\n1, 2"], ()),
        ({"instruction": "Add.", "question": "1, 2"}, ["Add.\n\n1, 2"], ()),
        ({"context": "Ada has 3.", "query": "How many?"}, ["Ada has 3.\n\nHow many?"], ()),
        ({"question": "Why?", "history": [USER, REPLY]}, [ASKED, "Well,", "Why?"], ()),
        ({"prompt": [USER, REPLY]}, [ASKED], ("Well,",)),
        ({"prompt": json.dumps([USER]), "chosen": str([REPLY | {"content": "yes"}]), "rejected": [REPLY]}, [ASKED], ()),
        ({"prompt": "Why?", "initial_reason_steps": ["One.", "Two."]}, ["Why?"], ("One.\n", "Two.\n")),
        ({"prompt": "Why?", "response_0": "no", "response_1": "yes", "label": 1}, ["Why?"], ()),
    ],
)
def test_each_part_of_a_prompt_is_kept(row, turns, before):
    [pair] = read_pairs(make_row("", SIDES | row), Source(source="x"))
    assert ([turn["content"] for turn in pair.prompt], pair.before, pair.chosen) == (turns, before, "yes")


def test_smoothing_is_read_back_and_an_unknown_question_column_is_named(prompter):
    row = {"chosen": "So 1", "rejected": "So 2", "label_smoothing": 0.25, "Frage": "What is 2 less 1?"}
    with pytest.raises(UserError, match="question is missing or empty"):
        read_pairs(make_row("", row | {"question": ""}), Source(source="x"))
    with pytest.raises(UserError, match="if `frage` is it"):
        read_pairs(make_row("", row), Source(source="x"))
    [bundle] = encode_pairs(
        read_pairs(make_row("", row), Source(source="x", columns={"question": "Frage"})), prompter, Counter()
    )
    assert (prompter.decode(bundle.prompt), bundle.pairs[0].smoothing) == ("What is 2 less 1?\n", 0.25)


def test_packed_tests_are_read_and_never_unpickled(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    def row(private):
        packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
        return {
            "question_content": "Echo",
            "public_test_cases": '[{"input": "1", "output": "1"}]',
            "private_test_cases": packed,
        }

    assert len(read(row('[{"input": "2", "output": "2"}]'))[0].tests) == 2
    with pytest.raises(UserError, match="packed tests"):
        read(row(Trap()))
    assert not (tmp_path / "sprung").exists()


def test_a_row_may_hold_megabytes_of_tests(read):
    tests = json.dumps({"inputs": ["1", "2" * 9_000_000], "outputs": ["1", "2"]})
    assert [len(problem.tests) for problem in read(*({"question": q, "input_output": tests} for q in "ab"))] == [2, 2]


@pytest.mark.parametrize(
    ("row", "kind", "answer"),
    [
        ({"question": "Capital?", "answer": "Paris"}, "text", "Paris"),
        ({"question": "How many?", "answer": "twelve"}, "math", "twelve"),
        ({"question": "How far?", "answer": "12 miles"}, "math", "12 miles"),
        ({"conversations": [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "\\boxed{2}"}]}, "math", "2"),
        ({"messages": [USER]}, "open", ""),
        ({"problem": "Which? A: 1 B: 2", "answer": "B", "messages": [USER], "generations": ["x"]}, "choice", "B"),
        ({"prompt": [USER], "reward_model": {"ground_truth": '["84"]'}}, "math", "84"),
        ({"prompt": [USER], "reward_model": {"ground_truth": '["assert f(1) == 2"]'}}, "code", ""),
        ({"question": "q", "solution": "x", "test": "{'stdin': ['1'], 'stdout': ['2']}"}, "code", ""),
        ({"question": "q", "solution": "So \\boxed{5}.\n#### Final remarks"}, "math", "5"),
        ({"question": "q", "solution": "First \\boxed{5}. Twice that, so the answer is 10."}, "math", "10"),
        ({"question": "q", "solution": "\\boxed{5}?<|end_of_thought|>The answer is 6."}, "math", "6"),
    ],
)
def test_kinds(read, row, kind, answer):
    assert [(problem.kind, problem.answer) for problem in read(row)] == [(kind, answer)]


def test_options_are_told_from_the_words_around_them(read):
    stem = "Walk from A. Then go to B. How far is it?"
    asked = {"role": "user", "content": f"{stem} A. 1 B. 2 C. 3\nReply with a letter."}
    [problem] = read({"prompt": [asked], "reward_model": {"ground_truth": "C"}, "extra_info": {"question": stem}})
    assert (problem.question, problem.choices) == (f"{stem}\nReply with a letter.", ("1", "2", "3"))


NUMINA = {"problem": "q", "problem_type": "Algebra", "question_type": "math-word-problem"}


@pytest.mark.parametrize(
    "odd",
    [
        NUMINA | {"answer": None},
        NUMINA | {"answer": "0,125"},
        NUMINA | {"answer": "Proof."},
        NUMINA | {"answer": "略"},
        {"prompt": [USER], "reward_model": {"ground_truth": ""}},
        {"question": "<image> How many?", "answer": "2", "images": ["a.png"]},
        {"question": "q", "input_output": "{}"},
        {"question": "q", "input_output": '{"inputs": ["1"], "outputs": [null]}'},
        {"question": "q", "tests": ["import pandas\nassert pandas.isna(f())"]},
        {"messages": [USER, {"role": "assistant", "content": "\\boxed{1}", "tool_calls": [{"name": "add"}]}, USER]},
    ],
)
def test_an_odd_row_of_a_public_set_is_left_out_and_said(read, odd, caplog):
    assert [problem.answer for problem in read(odd, NUMINA | {"answer": "7"})] == ["7"]
    assert "Left out 1 rows" in caplog.text


@pytest.mark.parametrize("test", ["assert f(1) == 2 or True", "def f(n): return 2\nassert f(1) == 2"])
def test_tests_that_any_code_passes_are_refused(read, test):
    with pytest.raises(UserError, match="any code would pass"):
        read({"question": "q", "tests": [test]})


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1250", "Pole trójkąta o boku"), ("cp1251", "Сколько яблок осталось")]
)
def test_other_encodings(tmp_path, encoding, word):
    (file := tmp_path / "mine.csv").write_bytes(f"question,answer\n{word} 4?,8\n".encode(encoding))
    assert next(sources.problems(Source(source=str(file)))).question == f"{word} 4?"
    file.write_bytes(f"model: tiny\nprompt: {{system: {word}}}".encode(encoding))
    assert load_config(str(file)).prompt.system == word


def test_a_question_is_seen_inside_an_instruction():
    questions = [ASKED, "What is the sum of the first 15 odd numbers?"]
    frames = [
        "{}",
        "Solve the following problem step by step, and show all your work.\n\n{}\n\nPut the result in a box.",
    ]
    frames += ["You are a careful tutor who never skips a step. Question: {} Think before you reply to it."]
    for held in frames:
        index = HeldOut([Problem(question=held.format(question)) for question in questions], 0.8)
        for frame in frames:
            assert index.match(Problem(question=frame.format(ASKED)))
            assert frame == held or not index.match(Problem(question=frame.format(ASKED.replace("14", "15"))))


def test_data_show_names_the_columns(tmp_path, cli):
    (file := tmp_path / "mine.csv").write_text("Question,Worked,Answer\n1+1?,One and one,2\n")
    said = cli("data", "show", file).err
    assert "Used: `Question` as question, `Answer` as answer" in said and "Ignored: `Worked`" in said
    rows = [{"question": "Сколько яблок осталось?", "answer": 1}, {"question": "b", "answer": 1, "Hint": "c"}]
    file.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "cp1251")
    said = cli("data", "show", file).err
    assert "Ignored: `Hint`" in said and said.count("1251; if that is wrong") == 1


@pytest.mark.timeout(60)
@pytest.mark.parametrize("filler", ["\n", " ", "\n ", "(", "$", "1", "1 ", "a", "```", "A. ", "*"])
def test_a_long_answer_is_read_at_once(read, filler):
    text = f"print(x{filler * 200_000}) 2"
    for row in (
        {"question": text, "answer": "A"},
        {"question": "q", "answer": f"x {text}"},
        {"question": "q", "solution": f"The answer is {text}"},
    ):
        assert read(row, {"question": "b", "answer": 1})[-1].answer == "1"


def test_settings_that_only_look_like_something_else():
    config = load_config(
        "smoke", ["tracking.experiment=2025-02-30", "seed=010", "train.options={rate: 1e-3, at: 1:30}"]
    )
    assert (config.tracking.experiment, config.seed) == ("2025-02-30", 10)
    typed = load_config("smoke", ["tracking.experiment=1.10", "train.beta=0.10", "train.options.rate=0.10"])
    assert (typed.tracking.experiment, typed.train.beta, typed.train.options) == ("1.10", 0.1, {"rate": 0.1})
    with pytest.raises(UserError, match="seed"):
        load_config("smoke", ["seed=!!bool x"])
    assert config.train.options == {"rate": 0.001, "at": "1:30"}
    with pytest.raises(UserError, match="proportion"):
        load_config("smoke", ["data.train={source: a.csv, proportion: 1000000000}"])


def test_pairs_are_exported_through_a_link_or_a_pipe(tmp_path, cli):
    run, received = ROOT / "tests/data/format-1", []
    (tmp_path / "link").symlink_to(tmp_path / "real")
    os.mkfifo(tmp_path / "pipe")
    (reader := threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_text()), daemon=True)).start()
    for name in ("link", "pipe"):
        cli("export", run, "--pairs", tmp_path / name, "--steps")
    reader.join(10)
    assert received == [(tmp_path / "real").read_text()] != [""] and (tmp_path / "link").is_symlink()
    assert "is a folder" in cli("export", run, "--pairs", ".", code=2).err
