import copy
import math
import random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mcts_core.config import TrainConfig
from mcts_core.learning.examples import ExampleGroup, Pair, Trace
from mcts_core.learning.objectives.batch import Baseline
from mcts_core.modelling import tree_attention
from mcts_core.modelling.head import ChunkedHead
from mcts_core.modelling.packing import Completion, completions, cost, pack, plan_rows
from mcts_core.modelling.scoring import Scorer
from tests.support.learning import row_loss
from tests.support.models import architecture, plain_logprobs


def nested_pairs(seed):
    rng = random.Random(seed)

    def text():
        return [rng.randrange(2, 258) for _ in range(rng.randint(1, 40))]

    prefix, pairs = [], []
    for _ in range(4):
        pairs.append(Pair(prefix, chosen := text(), chosen[:2] + text(), rng.random() / 2))
        prefix = prefix + chosen
    return ExampleGroup("", [0, 7, 8, *text()], pairs, lessons=[Trace([], text())])


BUNDLES = [nested_pairs(0), nested_pairs(1)]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8))
def test_each_token_sees_exactly_its_own_prefix_and_stands_once(sequences):
    row = pack(sequences)
    for sequence, places in zip(sequences, row.places, strict=True):
        assert [row.tokens[place] for place in places] == sequence
        for depth, place in enumerate(places):
            assert row.positions[place] == depth
            assert [other for other in range(len(row.tokens)) if other <= place < row.ends[other]] == places[
                : depth + 1
            ]
    assert len(row.tokens) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})


@given(st.lists(st.integers(1, 150), max_size=30), st.integers(1, 4))
def test_ranks_get_equally_many_rows_within_the_budget(costs, ranks):
    plan = plan_rows(costs, 100, ranks)
    rows = [row for own in plan for row in own]
    assert len({len(own) for own in plan}) == 1 and sorted(i for row in rows for i in row) == list(range(len(costs)))
    assert all(len(row) == 1 or sum(costs[i] for i in row) <= 100 for row in rows)


@pytest.mark.parametrize(
    ("family", "changes", "packs"),
    [
        ("llama", {"tie_word_embeddings": True}, True),
        ("mistral", {"sliding_window": 9}, True),
        ("qwen3", {}, True),
        ("gpt2", {}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("gemma2", {"sliding_window": 9}, False),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_rows_give_the_loss_and_gradients_of_plain_rows(family, changes, packs, checkpointing):
    model, results = architecture(family, **changes), []
    config = TrainConfig(objective="cdpo", nll_weight=0.3, length_exponent=1)
    for packing in (False, True):
        scorer = Scorer(copy.deepcopy(model), packing=packing, logit_chunk=50).train()
        if checkpointing:
            scorer.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        scores = scorer(completions(BUNDLES))
        figures = row_loss(BUNDLES, scores, Baseline(-5.0 * scores.mask), config)
        (loss := figures["loss"] + figures["ptx_loss"]).backward()
        results.append((loss, [parameter.grad for parameter in scorer.parameters()]))
    assert scorer.packed == packs
    assert (
        not packs or scorer.positions_run <= sum(map(cost, BUNDLES)) < sum(cost(b, packed=False) for b in BUNDLES) / 3
    )
    torch.testing.assert_close(results[1], results[0], atol=2e-4, rtol=1e-4)
    first = BUNDLES[0].pairs[0].chosen
    assert scores.scores[0, : len(first)].tolist() == pytest.approx(
        plain_logprobs(model, BUNDLES[0].prompt, first), abs=1e-4
    )


@pytest.mark.parametrize(
    ("prompt", "answers", "window", "has_masks"),
    [(9, 3, None, False), (9, 3, 50, True), (9, 3, 400, False), (600, 4, None, True)],
    ids=["chains", "chains past a window", "chains within a window", "a tree"],
)
def test_chains_need_no_mask_and_both_ways_give_a_plain_pass(prompt, answers, window, has_masks, monkeypatch):
    rng, model, results, masks = random.Random(0), architecture("mistral", sliding_window=window), [], []
    prompts = [rng.choices(range(2, 258), k=prompt) for _ in range(2)]
    batch = [Completion(p + rng.choices(range(2, 258), k=rng.randint(100, 200)), prompt) for p in prompts * answers]
    scorers = [Scorer(copy.deepcopy(model), packing=packing).train() for packing in (False, True)]
    attend = tree_attention.masked_attention
    monkeypatch.setattr(tree_attention, "masked_attention", lambda *given: masks.append(given[3]) or attend(*given))
    for scorer in scorers:
        (scores := scorer(batch).scores).mean().backward()
        results.append((scores, [parameter.grad for parameter in scorer.parameters()]))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert {mask is not None for mask in masks} == {has_masks}


@pytest.mark.parametrize("packing", [False, True])
def test_pitfall_9_eos_is_scored_when_it_is_also_the_pad_id(packing):
    scorer = Scorer(architecture("llama", pad_token_id=2, eos_token_id=2), packing=packing)
    scores = scorer([Completion([5, 7, 2], 1), Completion([5, 7, 8, 9, 2], 1)])
    assert scores.mask.sum(1).tolist() == (scores.scores < 0).sum(1).tolist() == [2, 4]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(
    ("family", "rates"), [("llama", ["attention_dropout"]), ("gpt2", ["attn_pdrop", "resid_pdrop", "embd_pdrop"])]
)
def test_pitfall_12_dropout_does_not_separate_policy_from_reference(packing, family, rates):
    scorer = Scorer(architecture(family, **dict.fromkeys(rates, 0.3)), packing=packing)
    with torch.no_grad():
        reference = Baseline(scorer.eval()(completions(BUNDLES)).scores)
        for _ in range(3):
            figures = row_loss(BUNDLES, scorer.train()(completions(BUNDLES)), reference, TrainConfig(objective="dpo"))
            assert float(figures["margin"]) == 0 and float(figures["loss"]) / 8 == pytest.approx(math.log(2))


@pytest.mark.parametrize("packing", [False, True])
def test_a_reward_is_the_classifiers_own_score_at_the_last_token(packing):
    config = architecture("llama", num_labels=1).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    batch = [Completion([5, 6, 0], 1), Completion([5, 6, 7, 8, 1], 1)]
    expected = [model(torch.tensor([item.tokens])).logits.item() for item in batch]
    scorer = Scorer(model, packing=packing)
    assert scorer.packed == packing and scorer(batch).scores[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_head_reports_the_entropy_at_each_scored_position():
    layer, hidden = torch.nn.Linear(4, 9), torch.randn(70, 4, generator=torch.Generator().manual_seed(0))
    head, rows = ChunkedHead(layer, 50, None), torch.tensor([0, 0, 40, 69])
    head.entropies = []
    with torch.no_grad():
        head(hidden, rows, torch.zeros_like(rows))
        expected = torch.distributions.Categorical(logits=layer(hidden[rows])).entropy()
    assert torch.allclose(torch.cat(head.entropies), expected, atol=1e-5)


@pytest.mark.parametrize("packing", [True, False])
def test_the_likeliest_tokens_and_given_ones_are_scored_as_a_plain_pass_scores_them(packing):
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, initializer_range=0.5, **shape))
    scorer, batch = (
        Scorer(copy.deepcopy(model), packing=packing, logit_chunk=2),
        [Completion([3, 4, 5, 6, 7], 2), Completion([3, 4, 9], 2)],
    )
    with torch.no_grad():
        found = scorer(batch, 3)
        again = scorer(batch, found.candidates.flip(-1))
        for row, item in enumerate(batch):
            plain = model(torch.tensor([item.tokens])).logits[0, item.start - 1 : -1].log_softmax(-1).topk(3)
            assert found.candidates[row, : len(plain.indices)].equal(plain.indices)
            assert torch.allclose(again.candidate_scores[row, : len(plain.values)].flip(-1), plain.values, atol=1e-5)
