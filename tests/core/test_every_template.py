"""Each chat template that TRL ships either makes and reads its own form of call, or is refused by name."""

import copy

import pytest
from trl.chat_template_utils import add_response_schema

from mcts_core import UserError
from mcts_core.config import PromptConfig
from mcts_core.environment import Call
from mcts_core.text import tools
from mcts_core.text.own_calls import OwnFormat
from mcts_core.text.prompts import Prompter
from mcts_core.text.turns import Turns
from tests.support.templates import NAMES, ends_of, tokenizer_with

KINDS = {"text": "string", "count": "integer", "tags": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "."} for name, kind in KINDS.items()},
}
SCHEMAS = [{"type": "function", "function": {"name": "note", "description": "Saves.", "parameters": PARAMETERS}}]
CALL = Call("note", {"text": "12", "count": 3, "tags": ["a", "b"]})
# TRL parses their calls, but they list no tools, or write no calls.
REFUSED_THOUGH_PARSED = ("deepseekv3", "deepseek_r1")


def prompter_for(name, **settings):
    tokenizer = tokenizer_with(name)
    return Prompter(tokenizer, PromptConfig(**settings), tokenizer.convert_tokens_to_ids(ends_of(name)))


def trl_parses(name):
    try:
        return bool(add_response_schema(copy.copy(tokenizer_with(name))))
    except ValueError:
        return False


@pytest.mark.parametrize("name", NAMES)
def test_a_template_reads_its_own_calls_or_is_refused_by_name(name):
    prompter = prompter_for(name)
    try:
        form = prompter.tool_format
    except UserError as refusal:
        assert f"the chat template of {name} knows tools" in str(refusal)
        assert name.startswith(REFUSED_THOUGH_PARSED) or not trl_parses(name)
        assert isinstance(prompter_for(name, call_form="simple").tool_format, tools.SimpleFormat)
        return
    assert isinstance(form, OwnFormat) or "tool" not in prompter.tokenizer.chat_template.replace("'tool'", "")
    turns = Turns(prompter)
    assert turns.read(turns.written(tools.calling([CALL])), SCHEMAS)[1] == [CALL]
    said, calls = turns.read(turns.written(tools.calling([], "It is 2.")), SCHEMAS)
    assert (said.strip(), calls) == ("It is 2.", [])
    told = prompter.decode(turns.results([Call("note", {}, "4171")]))
    assert told.count("4171") == 1 and "{}" not in told


@pytest.mark.parametrize(
    ("name", "turn", "end"),
    [
        ("llama3_1", '<|python_tag|>{"name": "note", "parameters": {"text": "12"}}', "<|eom_id|>"),
        ("llama3_2", 'Let me see. {"type": "function", "name": "note", "parameters": {"text": "12"}}', "<|eot_id|>"),
        (
            "qwen3_thinking_2507",
            'Hm.\n</think>\n\n<tool_call>\n{"name": "note", "arguments": {"text": "12"}}\n</tool_call>',
            "<|im_end|>",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "12"}',
            "<|call|>",
        ),
    ],
)
def test_a_call_is_read_as_the_model_writes_it(name, turn, end):
    prompter = prompter_for(name)
    assert Turns(prompter).read(prompter.encode(turn + end), SCHEMAS)[1] == [Call("note", {"text": "12"})]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3_coder", "<tool_call>\n<function=note>\n</function>\n<function=note>\n</function>\n</tool_call>"),
        ("qwen3_coder", '<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "note", "arguments": {}}\n{"name": \n</tool_call>'),
        ("llama3_1", '<|python_tag|>note.call(text="12")'),
        ("gptoss", ' to=functions.note<|channel|>commentary json<|message|>{"text": '),
    ],
)
def test_a_call_that_cannot_be_read_is_not_passed_over(name, turn):
    prompter = prompter_for(name)
    assert Turns(prompter).read(prompter.encode(turn + ends_of(name)[-1]), SCHEMAS)[1][-1].failure == "malformed"


def test_a_final_answer_in_json_is_no_call():
    prompter = prompter_for("llama3_1")
    assert Turns(prompter).read(prompter.response('{"name": "Ann", "age": 3}'), SCHEMAS)[1] == []


def test_a_variant_of_a_known_template_is_read_and_a_run_from_before_keeps_its_form():
    tokenizer = tokenizer_with("qwen3_coder")
    tokenizer.chat_template += "{# by someone else #}"
    assert isinstance(Prompter(tokenizer, PromptConfig()).tool_format, OwnFormat)
    assert isinstance(Prompter(tokenizer, PromptConfig(call_form="json")).tool_format, tools.SimpleFormat)
    assert isinstance(prompter_for("qwen2_5", call_form="json").tool_format, OwnFormat)


@pytest.mark.parametrize(("name", "role"), [("qwen2_5", "developer"), ("phi3", "critic"), ("gemma", "system")])
def test_a_message_that_the_template_would_lose_is_refused(name, role):
    with pytest.raises(UserError, match=r"chat template (drops|fails)"):
        prompter_for(name).render([{"role": role, "content": "Be brief."}, {"role": "user", "content": "Hi."}])
