from collections import Counter

import pytest
import tokenizers
import transformers

from mcts_core.config import PromptConfig
from mcts_core.engine import Sample
from mcts_core.learning.given import encode_pairs, encode_solution
from mcts_core.learning.preferences import TextPair
from mcts_core.problems.types import Problem, Question
from mcts_core.search.steps import cut_at_new_question
from mcts_core.text.prompts import Prompter
from tests.support.scripted import ScriptedEngine, search

TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
)
PROBLEM = Problem("", "math", "1+1", "2", solution="1+1=2")


def merging_tokenizer(bos=None, adds_bos=False, template=None):
    """Bytes, with a few merges: ` $`, `.\\n` and `.\\nQ` are single tokens."""
    merges = [("Ġ", "$"), (".", "Ċ"), (".Ċ", "Q")]
    pieces = ["<s>", "</s>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(pieces[:3])
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="</s>", chat_template=template
    )


@pytest.mark.parametrize(
    ("bos", "adds", "template", "count"),
    [
        ("<s>", True, "{{ bos_token }}" + TURNS, 1),
        ("<s>", True, TURNS, 1),
        ("<s>", True, None, 1),
        (None, False, TURNS, 0),
    ],
)
def test_pitfall_7_one_bos_or_none_and_the_same_ids_everywhere(bos, adds, template, count):
    prompter = Prompter(merging_tokenizer(bos, adds, template), PromptConfig())
    evaluated = prompter.prompt(PROBLEM.without_labels())
    searched = search(ScriptedEngine(prompter, {"": ["####2$"]}), PROBLEM).prompt
    assert evaluated == searched == encode_solution(PROBLEM, prompter, Counter()).prompt
    assert evaluated.count(0) == count and None not in evaluated and "None" not in prompter.decode(evaluated)


def test_pitfall_8_a_given_response_gets_one_eos_the_one_that_ends_a_turn():
    prompter = Prompter(merging_tokenizer(template=TURNS), PromptConfig(), end_tokens=[2])
    assert prompter.response("a") == prompter.response("a<end>") == [*prompter.encode("a"), 2]
    assert prompter.response("a", finished=False) == prompter.encode("a")


def test_pitfall_6_no_token_straddles_prompt_and_response():
    prompter = Prompter(merging_tokenizer(), PromptConfig())
    assert len(prompter.encode("Total cost: $14")) < len(prompter.encode("Total cost: ") + prompter.encode("$14"))
    [bundle] = encode_pairs([TextPair("Total cost: ", "$14", "15")], prompter, Counter())
    [pair] = bundle.pairs
    assert [prompter.decode(ids, special=True) for ids in (bundle.prompt, pair.chosen, pair.rejected)] == [
        "Total cost: ",
        "$14</s>",
        "15</s>",
    ]


def test_pitfall_10_a_given_pair_whose_prompt_fills_the_limit_is_counted():
    prompter, dropped = Prompter(merging_tokenizer(), PromptConfig(max_tokens=8)), Counter()
    assert list(encode_pairs([TextPair("12345678", "a", "b")], prompter, dropped)) == [] and dropped == {"too_long": 1}


def test_pitfall_11_a_stop_string_inside_a_token():
    prompter = Prompter(merging_tokenizer(), PromptConfig())
    tokens = prompter.encode("It is 2.\nQuestion:")
    cut = cut_at_new_question(Sample(tokens, [-float(i) for i in range(len(tokens))], "stop"), prompter)
    assert prompter.decode(cut.tokens) == "It is 2.\nQ" and cut.logprobs == [-float(i) for i in range(len(cut.tokens))]
    tree = search(ScriptedEngine(prompter, {"": ["It is 2.\nQuite.\n####2$"], "Q": ["uite$"]}), PROBLEM)
    assert tree.nodes[1].text == prompter.decode(tree.nodes[1].tokens) == "It is 2.\nQ"
    assert len(tree.nodes[1].logprobs) == len(tree.nodes[1].tokens)


def test_plain_template_with_examples_choices_and_braces():
    examples = [{"question": "1+1", "solution": "2"}]
    config = PromptConfig(template="Q: {question} {x}\nA: ", system="Be brief.", instruction="", examples=examples)
    prompter = Prompter(merging_tokenizer(template=TURNS), config)
    text = prompter.decode(prompter.prompt(Question("", "choice", "{0}?", ("a", "b"))))
    assert text == "Be brief.\n\nQ: 1+1 {x}\nA: 2\n\nQ: {0}?\n(A) a\n(B) b {x}\nA: "
