"""One scripted episode, played by TRL's `GRPOTrainer` and by us."""

import tempfile

import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from mcts_core.config import Source
from mcts_core.problems.files.rows import make_row
from mcts_core.problems.parsing import to_problem
from mcts_core.text.prompts import Prompter
from tests.support.templates import Reciter, tokenizer_with


class ScriptedTrainer(GRPOTrainer):
    """Only its sampling is replaced. It notes what its own code makes of the turns."""

    def _generate_single_turn(self, prompt_ids, *_, **__):
        turn = self.turns[min(len(self.prefixes), len(self.turns) - 1)][: self.max_completion_length]
        self.prefixes += prompt_ids[:1]
        return [list(turn) for _ in prompt_ids], None, None

    def _calculate_rewards(self, *given):
        raise ScoredError(super()._calculate_rewards(*given)[0])


class ScoredError(Exception):
    """Ends a step once its rewards are known."""


def trainer_for(template, rewards, weights=None, **parts):
    """`parts` are its `tools` and its `environment_factory`."""
    tokenizer = tokenizer_with(template)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16384, **sizes)
    shape.eos_token_id = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(tokenizer.extra_special_tokens)]
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "reward_weights": weights}
    config = GRPOConfig(tempfile.gettempdir(), use_cpu=True, bf16=False, report_to=[], **settings)
    rows = Dataset.from_list([{"prompt": "unused"}])
    return ScriptedTrainer(transformers.LlamaForCausalLM(shape), rewards, config, rows, None, tokenizer, **parts)


def by_trl(trainer, row, turns, tokens, most_turns):
    """The ids that each turn was asked to follow, and the reward, which is None if no function applies."""
    trainer.turns, trainer.prefixes = turns, []
    trainer.max_completion_length, trainer.max_tool_calling_iterations = tokens, most_turns - 1
    try:
        trainer._generate_and_score_completions([row, row])
    except ScoredError as scored:
        [parts] = scored.args
    return trainer.prefixes, None if parts.isnan().all() else float((parts * trainer.reward_weights).nansum())


def by_us(bench, tokenizer, row, turns, tokens, most_turns):
    """The same, and the tree."""
    config, engine = bench.config, Reciter(turns)
    if bench.environment:
        bench.environment.config = config.environment.model_copy(update={"max_turns": most_turns})
    ends = tokenizer.convert_tokens_to_ids(tokenizer.extra_special_tokens)
    prompter = Prompter(tokenizer, config.prompt.model_copy(update={"response_tokens": tokens}), ends)
    problem = to_problem(make_row("row 1", row), Source(source="rows"), reader="grader")
    tree = bench.wait(bench.searcher(engine, prompter, config.search.judge).for_training(problem, bench.grader, 0))
    return engine.prefixes, tree.leaves()[0].reward, tree
