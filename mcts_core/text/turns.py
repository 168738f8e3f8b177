"""Token ids for the turns of an episode. Each is encoded once, and appended to what was sampled."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from jinja2 import TemplateError

from mcts_core.engine import Tokens
from mcts_core.environment import Call, Message
from mcts_core.errors import UserError
from mcts_core.text import tools
from mcts_core.text.prompts import BREAK, Prompter
from mcts_core.text.thinking import after_thinking, fit_to

_ASKED = {"role": "user", "content": "a"}


class Turns:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        self._end = re.compile(f"({'|'.join(map(re.escape, prompter.end_texts))})")

    @functools.cached_property
    def _own_tokens(self) -> re.Pattern[str]:
        added = {token.content for token in self.prompter.tokenizer.added_tokens_decoder.values()}
        texts = sorted((text for text in added if text.strip() and len(text) > 1), key=len, reverse=True)
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, texts)) or '(?!)'}))(.)", re.DOTALL)

    def as_text(self, text: str) -> str:
        """With a break in whatever spells one of the tokenizer's own tokens, so that it is encoded as plain text."""
        return self._own_tokens.sub(rf"\1{BREAK}", text.replace(BREAK, ""))

    def read(self, turn: Tokens, offered: Sequence[Message]) -> tuple[str, list[Call]]:
        """What a finished turn says, and its calls. A call that is only thought of is none."""
        prompter = self.prompter
        text = prompter.decode(turn[:-1] if prompter.is_finished(turn) else turn, special=True)
        if not getattr(prompter.tokenizer, "response_template", None):
            text = after_thinking(prompter.opening + text) or ""
        return prompter.tool_format.parse(text, offered)

    def _after_question(self, messages: Sequence[Message]) -> str:
        whole = self.prompter.render([_ASKED, *messages])
        return whole[tools.shared_text(self.prompter.generation_prompt, whole) :]

    def results(self, calls: Sequence[Call]) -> Tokens:
        """All that follows the end of a calling turn, up to where the model writes again."""
        prompter = self.prompter
        told = tools.answering([replace(c, name=self.as_text(c.name), result=self.as_text(c.result)) for c in calls])
        if not prompter.is_chat:
            [turn], _ = prompter.tool_format.offering(told, ())
            return prompter.continuation(f"\n{turn['content']}\n")
        made = [Call(each["name"]) for each in told]
        try:
            rest = self._after_question([tools.calling(made), *told])
        except TemplateError:  # some take one call a turn, yet their models may write more
            rest = self._after_question([tools.calling(made[:1]), *told])
        return prompter.continuation(self._end.split(rest, maxsplit=1)[-1])

    def written(self, message: Message) -> Tokens:
        """An assistant's message, as the model would write it."""
        prompter = self.prompter
        if not message.get("tool_calls"):
            return prompter.reply(message["content"])
        if isinstance(prompter.tool_format, tools.SimpleFormat):
            return prompter.reply(prompter.tool_format.offering([message], ())[0][0]["content"])
        told = tools.answering([Call(call["function"]["name"]) for call in message["tool_calls"]])
        try:
            text = self._after_question([message, *told])
        except TemplateError as error:
            raise UserError(f"the model's template cannot write a stored turn with calls: {error}") from None
        turn, end, _ = self._end.split(text, maxsplit=1)
        return prompter.encode(fit_to(prompter.generation_prompt, turn) + end)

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
