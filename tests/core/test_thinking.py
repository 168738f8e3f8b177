import pytest

from mcts_core.text.prompts import Prompter
from mcts_core.text.thinking import after_thinking, fit_to
from tests.support.thinker import thinking_prompter


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("So 7.", "So 7."),
        ("<think>6?</think>\n\nSo 7.", "So 7."),
        ("6?</think>So 7.", "So 7."),
        ("<think>So 7.", None),
        ("<think>6?</think>7<think>Or 8", None),
        ("[THINK]6?[/THINK]So 7.", "So 7."),
        ("<|channel|>analysis<|message|>6?<|channel|>final<|message|>So 7.", "So 7."),
    ],
)
def test_the_answer_is_what_follows_the_thinking(response, answer):
    assert after_thinking(response) == answer


@pytest.mark.parametrize(
    ("prompt", "given", "fitted"),
    [
        ("A:<think>\n", "<think>\nHm.</think>7", "Hm.</think>7"),
        ("A:<think>\n", "7", "</think>\n\n7"),
        ("A:", "<think>Hm.</think>7", "<think>Hm.</think>7"),
        ("A:<think></think>\n", "<think>Hm.</think>7", "7"),
    ],
)
def test_a_prompt_and_a_given_response_hold_one_block(prompt, given, fitted):
    assert fit_to(prompt, given) == fitted


def test_template_arguments_reach_the_template_and_markers_show_even_as_special_tokens(tiny):
    thinks = thinking_prompter(tiny)
    direct = Prompter(
        thinks.tokenizer, thinks.config.model_copy(update={"template_arguments": {"enable_thinking": False}})
    )
    assert thinks.generation_prompt.endswith("<think>\n") and direct.generation_prompt.endswith("</think>\n")
    assert thinks.is_thinking(thinks.encode("7")) and not direct.is_thinking(direct.encode("7"))
    assert thinks.text(thinks.response("6?</think>7")) == "<think>6?</think>7" and len(thinks.encode("</think>")) == 1
