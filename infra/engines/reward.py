"""A reward or value model in this process. Attempts that arrive together are scored as one packed row."""

import asyncio
from pathlib import Path
from typing import Any

import torch

from infra import models
from mcts_core.config.operations import EngineConfig
from mcts_core.config.train import NormaliserConfig
from mcts_core.errors import UserError
from mcts_core.learning.losses import log_odds
from mcts_core.learning.normaliser import CONFIG_KEY, Normaliser
from mcts_core.modelling.packing import Completion
from mcts_core.modelling.scoring import Scorer
from mcts_core.modelling.threads import on_passing_thread
from mcts_core.search.judges.judge import Attempt
from mcts_core.text.prompts import Prompter


def _load(folder: Path, config: EngineConfig, value_head: dict[str, Any] | None) -> Scorer:
    model = models.load_model(folder, config.precision, reward=not value_head).to(models.default_device())
    scorer = Scorer(model, critic=bool(value_head))
    if scorer.critic is not None and value_head:
        scorer.critic.load_state_dict({name: torch.tensor(numbers) for name, numbers in value_head.items()})
    return scorer


class RewardModel:
    def __init__(self, folder: Path, policy: Prompter, config: EngineConfig) -> None:
        settings = models.read_config(folder)
        head = settings.get(models.VALUE_HEAD)
        if not models.is_judge(folder):
            raise UserError(f"{folder} is not a reward model; train one with train.objective=value or reward")
        self.policy, self.budget = policy, 4 * config.batch_tokens
        self.scorer = on_passing_thread(_load, folder, config, head)
        self.context = settings.get("max_position_embeddings") or policy.config.max_tokens
        saved = settings.get(CONFIG_KEY) or {"config": {"transform": "identity"}}
        self.normalise = Normaliser(**saved | {"config": NormaliserConfig(**saved["config"])})
        tokenizer = models.load_tokenizer(folder)
        self._own = None
        if tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            ends = models.end_tokens(folder) | {tokenizer.sep_token_id} - {None}
            self._own = Prompter(tokenizer, policy.config, ends)
        self._waiting: list[tuple[Completion, asyncio.Future[float]]] = []
        self._turn = asyncio.Lock()

    async def score(self, attempt: Attempt) -> float | None:
        prompt, response = attempt.prompt, attempt.response
        if self._own:  # only a model with another vocabulary needs the text encoded again
            text = self.policy.text(attempt.response)
            prompt, response = self._own.prompt(attempt.question), self._own.reply(text, attempt.finished)
        if len(prompt) + len(response) > self.context or (self.scorer.critic is not None and not response):
            return None
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(
            (Completion(prompt + response, len(prompt), () if self._own else attempt.observed), future)
        )
        async with self._turn:
            while not future.done():
                batch, size = [], 0
                while self._waiting and size < self.budget:
                    batch.append(self._waiting.pop(0))
                    size += len(batch[-1][0].tokens)
                scores = await asyncio.to_thread(on_passing_thread, self._run, [item for item, _ in batch])
                for (_, waiter), score in zip(batch, scores, strict=True):
                    waiter.set_result(score)
        return self.normalise(future.result())

    @torch.inference_mode()
    def _run(self, batch: list[Completion]) -> list[float]:
        scores, mask, allowances, *_ = self.scorer(batch)
        return list((scores[:, 0] if allowances is None else log_odds(scores, allowances, mask)).tolist())
