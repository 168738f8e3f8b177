"""Published chat templates, as TRL ships them."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from mcts_core import UserError
from mcts_core.config import PromptConfig
from mcts_core.problems.types import Question
from mcts_core.text.prompts import Prompter
from tests.core.test_prompts import merging_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ASKED = Question("", "math", "What is 6 times 7?")


def prompter_for(name, **settings):
    return Prompter(
        merging_tokenizer("<s>", template=(TEMPLATES / f"{name}.jinja").read_text()), PromptConfig(**settings)
    )


@pytest.mark.parametrize("name", ["idefics2", "idefics3", "smolvlm", "llava_next", "gemma3", "qwen3", "gptoss"])
def test_the_prompt_holds_the_question(name):
    assert ASKED.text in prompter_for(name).prompt_text(ASKED)


def test_a_template_that_loses_the_question_in_any_form_is_refused():
    with pytest.raises(UserError, match=r"drops the question.*prompt\.template"):
        Prompter(merging_tokenizer(template="Hello"), PromptConfig())


def test_gpt_oss_names_a_channel_before_a_given_answer_and_before_a_verdict():
    prompter = prompter_for("gptoss")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is 4.", "thinking": "Hm."}]
    whole = prompter.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("a<|end|><|start|>assistant")[2]
    assert prompter.decode(prompter.reply("<think>Hm.</think>It is 4.")) + "<|return|>" == whole
    assert prompter.decode(prompter.reply("It is 4.")) == "<|channel|>final<|message|>It is 4."
    assert prompter.decode(prompter.around("Right?", "")[1]).endswith("assistant<|channel|>final<|message|>")


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_prompt_is_the_same_tomorrow(name, monkeypatch):
    class Later(chat_template_utils.datetime):
        @classmethod
        def now(cls):
            return cls(2099, 9, 9)

    today = prompter_for(name).prompt_text(ASKED)
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert prompter_for(name).prompt_text(ASKED) == today != prompter_for(name, date="2020-02-02").prompt_text(ASKED)
