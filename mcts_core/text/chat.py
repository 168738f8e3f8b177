"""From an agent's requests to token ids, and from sampled ids to its replies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jinja2 import TemplateError

from mcts_core.engine import Tokens
from mcts_core.environment import Call, Message
from mcts_core.errors import RefusedRequestError, UnwritableError, UserError
from mcts_core.seeds import fingerprint
from mcts_core.text import tools
from mcts_core.text.prompts import Prompter
from mcts_core.text.requests import Request, for_template
from mcts_core.text.thinking import after_thinking
from mcts_core.text.turns import Turns


@dataclass(frozen=True, slots=True)
class Reply:
    """A turn of the model, as an agent gets it."""

    message: Message
    """In OpenAI's form."""
    finish: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    is_whole: bool
    """Whether the message holds all that was sampled. If not, those ids cannot stand for it in a later context."""


class Chat:
    """Writes requests with a model's template, and reads its turns."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        self._turns = Turns(prompter)

    def context(self, request: Request) -> Tokens:
        """The ids of a whole request. Raises `RefusedRequestError` if the template cannot write it."""
        try:
            return self.prompter.conversation(self._as_text(for_template(request.messages)), request.tools)
        except (UnwritableError, UserError, TypeError, AttributeError) as error:
            raise RefusedRequestError(str(error)) from None

    def extension(self, earlier: Request, turn: Tokens, reply: Reply, request: Request) -> Tokens | None:
        """The ids to append to `turn`, which was the `reply` to `earlier`, so that they stand for `request`.

        None if the request is not that one, its reply, and further messages.
        """
        count = len(earlier.messages)
        if len(request.messages) < count + 2 or request.tools != earlier.tools or not reply.is_whole:
            return None
        if request.messages[:count] != earlier.messages:
            return None
        repeated, *added = for_template(request.messages[count:])
        [given] = for_template([reply.message])
        if _trimmed(repeated) != _trimmed(given):
            return None
        try:
            following = self._turns.following(self._as_text(added))
        except (UnwritableError, TemplateError, TypeError):
            return None
        return following if self.prompter.is_finished(turn) else [self.prompter.eos, *following]

    def room(self, request: Request, context_length: int) -> int:
        """How many tokens the reply to a request may have."""
        limits = self.prompter.config
        room = min(limits.response_tokens, limits.max_tokens - context_length)
        return min(room, request.max_tokens or room)

    def meets_stop(self, request: Request, turn: Tokens) -> bool:
        """Whether the turn holds one of the request's stop strings."""
        text = self.prompter.decode(turn) if request.stop else ""
        return any(stop in text for stop in request.stop)

    def reply(self, request: Request, turn: Tokens, context_length: int) -> Reply:
        """The reply that a finished turn makes. It follows from its arguments alone, so that a replay gets the same."""
        prompter = self.prompter
        has_ended, is_stopped = prompter.is_finished(turn), self.meets_stop(request, turn)
        text = prompter.opening + _before_stop(prompter.decode(turn), request.stop)
        message = tools.with_thinking({"role": "assistant", "content": after_thinking(text) or ""}, text)
        calls = list[Call]()
        if request.tools and (has_ended or is_stopped):
            body, end = (
                prompter.decode(part, special=True) for part in (turn[: len(turn) - has_ended], turn[-1:] * has_ended)
            )
            parsed, calls = prompter.tool_format.parse(_before_stop(body, request.stop), end, request.tools)
            calls = [] if any(call.failure for call in calls) else calls  # the agent then gets the text as it is
        given = calls[:1] if request.one_call else calls
        if given:
            message["content"] = parsed["content"] or None
            message["tool_calls"] = [
                {
                    "id": f"call_{fingerprint(context_length, turn, place)[:16]}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for place, call in enumerate(given)
            ]
        finish: Literal["stop", "length"] = "stop" if has_ended or is_stopped else "length"
        is_whole = not is_stopped and len(given) == len(calls)
        return Reply(message, "tool_calls" if given else finish, context_length, len(turn), is_whole)

    def _as_text(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, with what users and tools say kept from spelling any of the tokenizer's own tokens."""
        return [
            each | {"content": self._turns.as_text(each["content"])} if each["role"] in ("user", "tool") else each
            for each in messages
        ]


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _trimmed(message: Message) -> Message:
    """The message without the spaces around its text, which agents often strip."""
    return {key: value.strip() if isinstance(value, str) else value for key, value in message.items()}
