"""Token ids for the turns of an episode. Each is encoded once, and appended to what was sampled."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from jinja2 import TemplateError

from mcts_core.engine import Tokens
from mcts_core.environment import Call, Message
from mcts_core.errors import UnwritableError
from mcts_core.text import tools
from mcts_core.text.own_calls import OwnFormat
from mcts_core.text.prompts import BREAK, Prompter

_ASKED = {"role": "user", "content": "a"}
_MARK = "zq7mark"  # stands where no template would write it


class Turns:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    @functools.cached_property
    def _own_tokens(self) -> re.Pattern[str]:
        added = {token.content for token in self.prompter.tokenizer.added_tokens_decoder.values()}
        texts = sorted((text for text in added if text.strip() and len(text) > 1), key=len, reverse=True)
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, texts)) or '(?!)'}))(.)", re.DOTALL)

    def as_text(self, text: str) -> str:
        """With a break in whatever spells one of the tokenizer's own tokens, so that it is encoded as plain text."""
        return self._own_tokens.sub(rf"\1{BREAK}", text.replace(BREAK, ""))

    def message(self, turn: Tokens, offered: Sequence[Message]) -> tuple[Message, list[Call]]:
        """A turn as the message that TRL would make of it, and its calls. A call that is only thought of is none."""
        prompter, length = self.prompter, len(turn) - self.prompter.is_finished(turn)
        text, end = (prompter.decode(part, special=True) for part in (turn[:length], turn[length:]))
        return prompter.tool_format.parse(text, end, offered)

    def read(self, turn: Tokens, offered: Sequence[Message]) -> tuple[str, list[Call]]:
        """What a turn says, and its calls."""
        message, calls = self.message(turn, offered)
        return message["content"], calls

    def results(self, calls: Sequence[Call]) -> Tokens:
        """All that follows the end of a calling turn, up to where the model writes again."""
        prompter, form = self.prompter, self.prompter.tool_format
        told = tools.answering([replace(c, name=self.as_text(c.name), result=self.as_text(c.result)) for c in calls])
        if not prompter.is_chat:
            [turn], _ = form.offering(told, ())
            return prompter.continuation(f"\n{turn['content']}\n")
        return self.following(told)

    def following(self, told: Sequence[Message]) -> Tokens:
        """The ids of the messages that follow a turn's end, up to where the model writes again."""
        prompter = self.prompter
        if told[0]["role"] == "tool" and isinstance(form := prompter.tool_format, OwnFormat):
            # One call stands for all, since some templates take only one a turn, yet their models may write more.
            return prompter.continuation(form.write([tools.calling([Call(told[0]["name"])]), *told])[2])
        rest = prompter.render([_ASKED, tools.calling([], _MARK), *told]).partition(_MARK)[2]
        return prompter.continuation(re.sub(rf"\A\s*(?:{'|'.join(map(re.escape, prompter.end_texts))})", "", rest))

    def written(self, message: Message) -> Tokens:
        """An assistant's message, as the model would write it."""
        prompter = self.prompter
        if not message.get("tool_calls"):
            return prompter.reply(message["content"])
        if not isinstance(form := prompter.tool_format, OwnFormat):
            return prompter.reply(form.offering([message], ())[0][0]["content"])
        names = [call["function"]["name"] for call in message["tool_calls"]]
        try:
            turn, end, _ = form.write([message, *tools.answering(list(map(Call, names)))])
        except (TemplateError, TypeError) as error:
            raise UnwritableError(f"the model's chat template fails on a turn with calls, with `{error}`") from None
        if [call.name for call in form.parse(turn, end, ())[1]] != names:
            raise UnwritableError("the model's chat template does not write all of a turn's calls")
        return prompter.encode(turn + end)

    def episode(self, messages: Sequence[Message]) -> tuple[Tokens, list[int]]:
        """Stored turns and results, and the places of the results' tokens. Results at the end teach nothing."""
        tokens, observed, waiting = list[int](), list[int](), list[Call]()
        for message in messages:
            if message["role"] == "tool":
                waiting.append(Call(message.get("name") or "", result=message["content"]))
                continue
            given = self.results(waiting) if waiting else []
            written, waiting = self.written(message), []
            unscored = len(given) + (len(written) if message.get("unscored") else 0)
            observed += range(len(tokens), len(tokens) + unscored)
            tokens += given + written
        return tokens, observed
