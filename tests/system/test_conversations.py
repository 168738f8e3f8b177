"""A problem is a conversation, and the model sees all of it wherever it is asked."""

import json

import mlflow
import pytest

from infra.serving.folder import write_model_folder
from infra.serving.mcts_dpo_model import Answerer
from mcts_core import Attempt, Grader, Problem
from mcts_core.config import GradingConfig, PromptConfig
from mcts_core.problems.overlap import HeldOut
from mcts_core.text.prompts import messages_for
from tests.support.models import architecture, saved
from tests.support.runs import LEAST, do, lines, opened
from tests.support.scripted import WeightedEngine, searcher_for

ASKED = "How many jars are in three of these crates?"


def crate(jars):
    turns = [("system", f"A crate holds {jars} jars."), ("user", "Hello."), ("assistant", "Hi."), ("user", ASKED)]
    return {"prompt": [{"role": role, "content": content} for role, content in turns], "answer": 3 * jars}


@pytest.fixture
def crates(tmp_path):
    (file := tmp_path / "crates.jsonl").write_text("\n".join(json.dumps(crate(jars)) for jars in range(2, 22)))
    return file


def test_examples_come_between_a_rows_system_message_and_its_turns():
    config = PromptConfig(system="Ours.", instruction="Go.", examples=[{"question": "1+1?", "solution": "2"}])
    problem = Problem(question="And then?", earlier=(("system", "Theirs."), ("user", "Hi."), ("assistant", "Yes?")))
    said = [message["content"] for message in messages_for(problem.without_labels(), config)]
    assert said == ["Theirs.", "1+1?\nGo.", "2", "Hi.", "Yes?", "And then?\nGo."]


def test_the_model_sees_the_conversation_when_it_judges_itself(prompter):
    judge = searcher_for(WeightedEngine(prompter, [0], {"x": 1}), judge={"kind": "self"}).judge
    question = Problem(question=ASKED, earlier=(("system", "A crate holds 2 jars."),)).without_labels()
    assert "A crate holds 2 jars." in prompter.decode(judge.prompt(Attempt(question, [0], [], False)))


def test_another_preamble_hides_no_held_out_problem_but_other_facts_make_another_problem():
    def asked(system, answer):
        return Problem(question=ASKED, answer=answer, earlier=(("system", system),) if system else ())

    held_out = HeldOut([asked("A crate holds 12.", "36")], 0.8)
    others = [asked("Be brief. A crate holds 12.", "36"), asked("", "36"), asked("A crate holds 20.", "60")]
    assert held_out.apart(others) == others[2:]


def test_data_show_prints_the_prompt_and_a_users_grader_gets_none_of_our_instructions(crates, cli, tmp_path):
    (tmp_path / "mine.py").write_text("def grade(response, problem): return True")
    ours, own = (
        lines(cli("data", "show", crates, "--limit", "1", *settings).out)[0]["prompt"]
        for settings in ([], [f"grading.function={tmp_path}/mine.py:grade"])
    )
    assert own == crate(2)["prompt"] and ours[:3] == own[:3] and "step by step" in ours[3]["content"]
    [shown] = lines(cli("data", "show", crates, "--limit", "1", "--recipe", "smoke").out)
    assert shown["prompt"] == f"A crate holds 2 jars.\n\nHello.\nHi.\n\n{ASKED}\n"


def test_a_trl_reward_that_hides_its_errors_gets_the_form_that_the_row_has(tmp_path):
    source = "def reward(completions, **_):\n try: return [float(c[0]['content'] == '6') for c in completions]\n"
    (tmp_path / "mine.py").write_text(source + " except Exception: return [0.0]")
    with Grader(GradingConfig(function=f"{tmp_path}/mine.py:reward", threshold=1), 1) as grader:
        assert grader.grade_now(Problem(question=ASKED, columns=crate(2)), "6") == "correct"


@pytest.mark.slow
def test_search_evaluation_and_the_served_model_all_see_the_conversation(crates, smoke, tmp_path):
    settings = [f"data.train={crates}", f"model={smoke.model(0)}", "warm_start.problems=0", "search.problems=4"]
    with opened(tmp_path / "run", *settings, "search.iterations=1") as run:
        do(run, 0, "prepare", "train", "evaluate")
        do(run, 1, "search")
        assert run.record.sets == {"train": 13, "validation": 3, "test": 4}
        for tree in run.record.trees(1):
            assert run.prompter.decode(tree.prompt).startswith(f"A crate holds {int(tree.answer) // 3} jars.")
        write_model_folder(run.record, 0, tmp_path)
        served = Answerer(tmp_path / "data")
        for problem, predicted in zip(
            run.record.problems("validation"), run.record.predictions(0, "eval-validation-greedy"), strict=True
        ):
            request = {"messages": crate(int(problem.answer) // 3)["prompt"]}
            assert served._prompt(request) == run.prompter.prompt_text(problem.without_labels())
            assert served.predict(request)["choices"][0]["message"]["content"] == predicted.response.text
        loaded = mlflow.pyfunc.load_model(str(tmp_path))
        short = {"messages": [{"role": "user", "content": ASKED}], "max_tokens": 1}
        [plain] = loaded.predict([ASKED])
        assert len(plain) > 1 and loaded.predict(short)["choices"][0]["message"]["content"] == plain[0]
        assert loaded.predict([ASKED], params={"max_tokens": 1}) == [plain[0]]
        assert len({*loaded.predict([ASKED] * 4, params={"temperature": 9.0})}) > 1
        with pytest.raises(ValueError, match="does not take logit_bias"):
            served.predict(request | {"logit_bias": {"1": 5}})
        with pytest.raises(ValueError, match="a user's message"):
            served.predict({"messages": [{"role": "assistant", "content": "Hi."}]})


@pytest.mark.slow
def test_the_served_model_loads_with_a_vision_tower_and_keeps_the_markers_of_thinking(tiny, tmp_path, monkeypatch):
    from transformers import AutoModelForImageTextToText, Mistral3Config

    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Mistral3Config(text_config=architecture("mistral").config.to_dict(), vision_config=vision)
    start = saved(AutoModelForImageTextToText.from_config(config), tiny, tmp_path / "model")
    with opened(tmp_path / "run", *LEAST, f"model={start}", "prompt.stop=[so]") as run:
        do(run, 0, "prepare", "train")
        write_model_folder(run.record, 0, tmp_path)
    served = Answerer(tmp_path / "data")
    assert served.predict("1+1") != served.predict("25-7")
    served.tokenizer.add_special_tokens({"extra_special_tokens": ["[THINK]", "[/THINK]"]})
    written = served.tokenizer.encode("[THINK]so 2[/THINK]2 so on", add_special_tokens=False)
    monkeypatch.setattr(served.model, "generate", lambda ids, **_: ids.new_tensor([[*ids[0], *written]]))
    assert served.predict("1+1") == ["[THINK]so 2[/THINK]2 "]
