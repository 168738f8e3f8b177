"""A reward model in this process. Attempts that arrive together are scored as one packed row."""

import asyncio
from pathlib import Path

import torch

from infra import models
from mcts_core.config.method import NormaliserConfig
from mcts_core.config.operations import EngineConfig
from mcts_core.engine import Tokens
from mcts_core.errors import UserError
from mcts_core.learning.normaliser import CONFIG_KEY, Normaliser
from mcts_core.learning.packing import Completion
from mcts_core.learning.scoring import Scorer
from mcts_core.prompts import Prompter
from mcts_core.search.judges import Attempt
from mcts_core.threads import on_passing_thread


class RewardModel:
    def __init__(self, folder: Path, policy: Prompter, config: EngineConfig) -> None:
        if not models.is_reward_model(folder):
            raise UserError(f"{folder} is not a reward model; train one with train.objective=reward")
        self.policy, self.budget = policy, 4 * config.batch_tokens
        self.scorer = on_passing_thread(
            lambda: Scorer(models.load_model(folder, config.precision, reward=True).to(models.default_device()))
        )
        settings = models.read_config(folder)
        self.context = settings.get("max_position_embeddings") or policy.config.max_tokens
        saved = settings.get(CONFIG_KEY) or {"config": {"transform": "identity"}}
        self.normalise = Normaliser(**saved | {"config": NormaliserConfig(**saved["config"])})
        tokenizer = models.load_tokenizer(folder)
        self._own = None
        if tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            ends = models.end_tokens(folder) | {tokenizer.sep_token_id} - {None}
            self._own = Prompter(tokenizer, policy.config, ends)
        self._waiting: list[tuple[Tokens, asyncio.Future[float]]] = []
        self._turn = asyncio.Lock()

    async def score(self, attempt: Attempt) -> float | None:
        tokens = attempt.prompt + attempt.response
        if self._own:  # only a model with another vocabulary needs the text encoded again
            text = self.policy.decode(attempt.response)
            tokens = self._own.prompt(attempt.question) + self._own.response(text, attempt.finished)
        if len(tokens) > self.context:
            return None
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((tokens, future))
        async with self._turn:
            while not future.done():
                batch, size = [], 0
                while self._waiting and size < self.budget:
                    batch.append(self._waiting.pop(0))
                    size += len(batch[-1][0])
                scores = await asyncio.to_thread(on_passing_thread, self._run, [tokens for tokens, _ in batch])
                for (_, waiter), score in zip(batch, scores, strict=True):
                    waiter.set_result(score)
        return self.normalise(future.result())

    @torch.inference_mode()
    def _run(self, sequences: list[Tokens]) -> list[float]:
        return list(self.scorer([Completion(tokens, 1) for tokens in sequences]).scores[:, 0].tolist())
