"""Answering requests with a trained model, from the same token ids as in its training."""

import secrets
from collections import deque
from typing import NamedTuple

from mcts_core.engine import Engine, Sampling, Tokens
from mcts_core.errors import RefusedRequestError
from mcts_core.text.chat import Chat, Reply
from mcts_core.text.prompts import Prompter
from mcts_core.text.requests import Request

REMEMBERED_TURNS = 1024


class _Turn(NamedTuple):
    request: Request
    context: Tokens
    sampled: Tokens
    reply: Reply


class Conversations:
    """Remembers recent turns, so that a request which extends one is appended to the ids that were sampled."""

    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self._engine, self._chat = engine, Chat(prompter)
        self._recent = deque[_Turn](maxlen=REMEMBERED_TURNS)

    async def respond(self, request: Request) -> Reply:
        """A request with no temperature is answered greedily, as in evaluation."""
        context = self._context(request)
        room = self._chat.room(request, len(context))
        if room <= 0:
            most = self._chat.prompter.config.max_tokens
            raise RefusedRequestError(f"the messages have {len(context)} tokens, and prompt.max_tokens is {most}")
        chosen = request.sampling
        seed = chosen.get("seed", secrets.randbits(63)) % 2**63
        draw = Sampling(seed, room, chosen.get("temperature", 0.0), chosen.get("top_p", 1.0), stop=request.stop)
        [sample] = await self._engine.sample(context, [draw])
        reply = self._chat.reply(request, sample.tokens, len(context))
        self._recent.appendleft(_Turn(request, context, sample.tokens, reply))
        return reply

    def _context(self, request: Request) -> Tokens:
        for turn in self._recent:
            if added := self._chat.extension(turn.request, turn.sampled, turn.reply, request):
                return turn.context + turn.sampled + added
        return self._chat.context(request)
