"""Calls and results in real models' templates, of which TRL ships copies."""

import copy
import json
from collections import Counter
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra import models
from mcts_core.config import PromptConfig, Source
from mcts_core.environment import Call
from mcts_core.learning.given import encode_instruction, encode_solution
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.parsing import to_problem
from mcts_core.text import tools
from mcts_core.text.own_calls import OwnFormat
from mcts_core.text.prompts import Prompter
from mcts_core.text.turns import Turns

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
SCHEMAS = [{"type": "function", "function": ADD}]
CALL = Call("add", {"a": 1}, "it is 2")
ASKED = {"role": "user", "content": "What is 1 + 1?"}
EPISODE = [tools.calling([CALL]), *tools.answering([CALL]), tools.calling([], "The answer is 2.")]
# Each with the token that ends its turns, and whether it has a form of call.
TEMPLATES = {
    "qwen2_5": ("<|im_end|>", True),
    "qwen3_instruct_2507": ("<|im_end|>", True),
    "llama3_1": ("<|eot_id|>", True),
    "qwen3_5_nothink": ("<|im_end|>", True),
    "smollm2": ("<|im_end|>", False),
    "gemma": ("<end_of_turn>", False),  # which takes no system message
}


@pytest.fixture(scope="module")
def prompters(tiny):
    made = {}
    for name, (end, _) in TEMPLATES.items():
        tokenizer = models.load_tokenizer(tiny)
        tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": ["<|im_start|>"]})
        tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
        tokenizer.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
        made[name] = Prompter(tokenizer, PromptConfig(max_tokens=4000))
    return made


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_episode_is_what_the_template_would_write_and_its_call_is_read_back(prompters, name):
    prompter, turns = prompters[name], Turns(prompters[name])
    assert isinstance(prompter.tool_format, OwnFormat) == TEMPLATES[name][1]
    prompt, written = prompter.conversation([ASKED], SCHEMAS), turns.written(EPISODE[0])
    assert "Adds." in prompter.decode(prompt) and turns.read(written, SCHEMAS)[1] == [Call("add", {"a": 1})]
    assert turns.read(turns.written(EPISODE[2]), SCHEMAS) == ("The answer is 2.", [])
    if name != "qwen3_5_nothink":  # which writes earlier turns otherwise than they were sampled
        assert prompt + written + turns.results([CALL]) == prompter.conversation([ASKED, *EPISODE[:2]], SCHEMAS)


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", False), ("qwen3", True), ("qwen3_thinking_2507", True)])
def test_a_thinking_models_calls_keep_their_own_form(prompters, name, thinks):
    tokenizer = copy.deepcopy(prompters["qwen2_5"].tokenizer)
    tokenizer.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    turns = Turns(prompter := Prompter(tokenizer, PromptConfig(template_arguments={"enable_thinking": thinks})))
    written = turns.written(EPISODE[0])
    assert "<tool_call>" in prompter.decode(written) and turns.read(written, SCHEMAS)[1] == [Call("add", {"a": 1})]


def test_a_template_that_takes_one_call_a_turn_is_still_told_two_results(prompters):
    assert prompters["llama3_1"].decode(Turns(prompters["llama3_1"]).results([CALL, CALL])).count("it is 2") == 2


PIECES = ["<|im_end|>", "<|eot_id|>", "</tool_response>", "<|im_start|>", "<|im_", "end|>", "\ue001", "</s>", "a", '"']


@given(st.sampled_from(sorted(TEMPLATES)), st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_result_can_add_one_of_the_templates_own_tokens(prompters, name, result):
    prompter = prompters[name]

    def own_tokens(text):
        tokens = Turns(prompter).results([Call("add", {}, text)])
        return [token for token in tokens if token in prompter.tokenizer.added_tokens_decoder]

    assert own_tokens(result) == own_tokens("plain")


@given(st.lists(st.sampled_from(["CALL ", "add", " ", "\n", "{", "}", '"a"', ":", "1", "<tool_call>", "[", "NaN"])))
def test_whatever_a_model_writes_is_read_without_an_error(prompters, pieces):
    for prompter in (prompters["qwen2_5"], prompters["smollm2"]):
        for call in Turns(prompter).read(prompter.response("".join(pieces)), SCHEMAS)[1]:
            assert isinstance(call.arguments, dict) and call.failure in (None, "malformed")


def test_a_call_that_is_only_thought_of_is_not_made(prompters):
    turns, prompter = Turns(prompters["smollm2"]), prompters["smollm2"]
    text = '<think>\nCALL add {"a": 1}\n</think>\nCALL add {"a": 2}\nCALL add {"a": 3}'
    assert [call.arguments["a"] for call in turns.read(prompter.response(text), SCHEMAS)[1]] == [2, 3]


_OPENAI = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}],
}
_SHAREGPT = [("human", ASKED["content"]), ("function_call", '{"name": "add", "arguments": {"a": 1}}')]
_SHAREGPT += [("observation", "it is 2"), ("gpt", "The answer is 2.")]
ROWS = [
    {"messages": [ASKED, *EPISODE], "tools": SCHEMAS},
    {"prompt": [ASKED], "completion": EPISODE, "tools": [ADD]},
    {
        "messages": json.dumps([ASKED, _OPENAI, {"role": "tool", "content": "it is 2"}, EPISODE[2]]),
        "tools": json.dumps(SCHEMAS),
    },
    {"conversations": [{"from": who, "value": text} for who, text in _SHAREGPT], "tools": json.dumps([ADD])},
]


@pytest.mark.parametrize("row", ROWS)
def test_stored_conversations_with_calls_train_on_the_models_turns_alone(prompters, row):
    prompter, read, source = prompters["qwen2_5"], make_row("row 1", row), Source(source="rows")
    problem = to_problem(read, source)
    assert (problem.answer, problem.without_labels().schemas) == ("2", SCHEMAS)
    for bundle in (
        encode_instruction(read, source, prompter, Counter()),
        encode_solution(problem, prompter, Counter()),
    ):
        [trace] = bundle.traces
        scored = [token for place, token in enumerate(trace.tokens) if place not in trace.observed]
        expected = (
            '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>The answer is 2.<|im_end|>'
        )
        assert prompter.decode(scored, special=True) == expected and "it is 2" in prompter.decode(trace.tokens)
        assert "Adds." in prompter.decode(bundle.prompt)


def test_the_parts_of_a_stored_turn_are_joined_and_a_named_tool_has_its_schema(prompters):
    said = [_SHAREGPT[0], ("gpt", "Let me see."), *_SHAREGPT[1:]]
    row = make_row("", {"conversations": [{"from": who, "value": text} for who, text in said], "tools": ["add"]})
    prompter = prompters["qwen2_5"]
    bundle = encode_instruction(row, Source(source="rows"), prompter, Counter(), SCHEMAS)
    assert prompter.decode(bundle.traces[0].tokens, special=True).startswith("Let me see.\n<tool_call>")
    assert "Adds." in prompter.decode(bundle.prompt)
