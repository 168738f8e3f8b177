"""The one place where text becomes token ids, so that search, training and evaluation agree on them."""

import copy
import functools
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from mcts_core.config import PromptConfig
from mcts_core.engine import Tokens
from mcts_core.environment import Message
from mcts_core.errors import UnwritableError, UserError
from mcts_core.grading.answers.extraction import states_answer
from mcts_core.problems.types import LETTERS, Problem, Question
from mcts_core.stretches import NEW_STRETCH, stretches_of
from mcts_core.text import thinking
from mcts_core.text.own_calls import OwnFormat, UnreadableFormError
from mcts_core.text.tools import SimpleFormat, ToolFormat

PLAIN_TEMPLATE = "Question: {question}\nAnswer:\n"
INSTRUCTIONS = {
    "math": 'Solve this step by step, and end with "The answer is" and the result.',
    "choice": 'Think step by step, and end with "The answer is" and the letter of one option.',
    "code": "Write the Python code in one code block.",
    "program": "Write a Python program that prints the answer, in one code block.",
    "text": 'Think step by step, and end with "The answer is" and the answer.',
    "gym": 'End with "The answer is" and the answer.',
    "custom": "",
    "open": "",
}
# Takes the place of the clock that Transformers gives to templates, which can be handed only plain data.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set day = namespace(text=format) %}{% for code in date_fields %}"
    "{% set day.text = day.text.replace(code, date_fields[code]) %}{% endfor %}{{ day.text }}{% endmacro %}{{ '' }}"
)
_KNOWS_TOOLS = re.compile(r"\btool(?:s|_calls)\b")
ENGINE_MARGIN = 8  # SGLang keeps six tokens of the context to itself
NEW_CONTEXT = "\n[new context]\n"  # how people are shown where a new stretch begins
_SLOT = "\ue000"  # a private-use character, which marks where ids go into a rendered template
BREAK = "\ue001"  # another, across which no token is made


class Prompter:
    def __init__(self, tokenizer: Any, config: PromptConfig, end_tokens: Collection[int] = ()) -> None:
        """`end_tokens` are the ids that end generation beside the tokenizer's own EOS."""
        self.tokenizer, self.config = tokenizer, config
        self.end_tokens = frozenset({*end_tokens, tokenizer.eos_token_id} - {None})
        if not self.end_tokens:
            raise UserError("the model has no end-of-sequence token, so its answers could never finish")
        self.is_chat = config.template is None and bool(tokenizer.chat_template)
        self._in_parts = False
        self._fault_with = functools.lru_cache(1024)(self._try_roles)
        self._find_how_to_ask()
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self.eos = self._end_of_turn()
        self.piece = functools.cache(self._piece)
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        markers = [marker for pair in thinking.MARKERS for marker in pair]
        hidden = {number for number, text in special.items() if not any(text in marker for marker in markers)}
        self._hidden = hidden if len(hidden) < len(special) else None  # markers must show, even if they are special
        self.generation_prompt = self.render([{"role": "user", "content": "a"}])
        self.opening = thinking.opened_by(self.generation_prompt)
        """The marker with which the template begins a response's thinking, if it does."""

    def within(self, longest: int | None) -> "Prompter":
        """With `max_tokens` lowered to an engine's limit, if that falls just short of it."""
        if longest is None or not 0 < self.config.max_tokens - longest <= ENGINE_MARGIN:
            return self
        return self.changed(max_tokens=longest)

    def changed(self, **limits: Any) -> "Prompter":
        """A copy with other values for settings that the template does not read."""
        other = copy.copy(self)
        other.config = self.config.model_copy(update=limits)
        return other

    def encode(self, text: str) -> Tokens:
        first, *rest = text.split(BREAK)
        tokens = list(self.tokenizer.encode(first, add_special_tokens=False))
        return tokens + [token for piece in rest for token in self.continuation(piece)]

    @functools.cached_property
    def end_texts(self) -> list[str]:
        return [self.decode([token], special=True) for token in sorted(self.end_tokens)]

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        """Raises `UserError` for a template that knows tools in a form that cannot be read."""
        form = self.config.call_form
        if self.is_chat and form != "simple" and _KNOWS_TOOLS.search(str(self.tokenizer.chat_template)):
            try:
                return OwnFormat(self.tokenizer, self._apply_template, self.end_texts, borrows=form == "own")
            except UnreadableFormError as cause:
                if form == "own":
                    raise UserError(
                        f"the chat template of {self.tokenizer.name_or_path or 'the model'} knows tools, but {cause}. "
                        "Give its tokenizer a response_template, or set prompt.call_form=simple and teach the model "
                        "that form with a warm start"
                    ) from None
        takes_system = not (self.is_chat and self._fault_with(("system", "user")))
        return SimpleFormat("system" if takes_system else "user", self.opening)

    def continuation(self, text: str) -> Tokens:
        """The ids of a text that follows other text. Some tokenizers put a space before whatever they begin with."""
        anchor = self.encode("\n")
        joined = self.encode("\n" + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self.encode(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        if NEW_STRETCH in tokens:
            first, *later = stretches_of(tokens)
            return NEW_CONTEXT.join(self.decode(part, special) for part in [first, *filter(None, later)])
        if self._hidden is not None and not special:
            tokens, special = [token for token in tokens if token not in self._hidden], True
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def text(self, response: Sequence[int]) -> str:
        """A response for people and graders. It shows the start of its thinking, even if the template wrote that."""
        return self.opening + self.decode(response)

    def is_thinking(self, response: Sequence[int]) -> bool:
        return thinking.answer_start(self.text(response)) is None

    def _piece(self, token: int) -> str:
        """One token's text. It is decoded after another, since some tokenizers strip a leading space."""
        anchor = self.encode("a")
        return self.decode([*anchor, token])[len(self.decode(anchor)) :]

    def prompt(self, question: Question, hint: str = "") -> Tokens:
        return self.conversation(messages_for(question, self.config, hint), question.schemas)

    def prompt_text(self, question: Question) -> str:
        return self.render(messages_for(question, self.config), question.schemas)

    def prompts(self, questions: Sequence[Question]) -> list[Tokens]:
        """`prompt` for many questions, which the tokenizer takes as one batch, on all cores."""
        texts = [self.prompt_text(question) for question in questions]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False) if texts else {}
        return [self._with_bos(tokens) for tokens in encoded.get("input_ids", ())]

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> Tokens:
        """The ids up to where the assistant's next turn begins."""
        return self.begin(self.render(messages, tools))

    def begin(self, text: str) -> Tokens:
        """Ids that start a sequence: one BOS if the template or the tokenizer wants one, else none."""
        return self._with_bos(self.encode(text))

    def _with_bos(self, tokens: Tokens) -> Tokens:
        return tokens if tokens[:1] == self._bos else self._bos + tokens

    def around(self, before: str, after: str) -> tuple[Tokens, Tokens]:
        """The ids on either side of sampled ids that are quoted in a user's turn. The reply begins with no thinking."""
        content = before.replace(_SLOT, "") + _SLOT + after
        head, _, tail = self.render([{"role": "user", "content": content}], enable_thinking=False).rpartition(_SLOT)
        return self.begin(head), self.encode(tail + thinking.fit_to(tail, ""))

    def response(self, text: str, finished: bool = True) -> Tokens:
        """A given response, encoded apart from its prompt so that no token straddles the two."""
        tokens = self.encode(text)
        return [*tokens, self.eos] if finished and not self.is_finished(tokens) else tokens

    def reply(self, text: str, finished: bool = True) -> Tokens:
        """`response`, for a text that follows the template's generation prompt."""
        return self.response(thinking.fit_to(self.generation_prompt, text), finished)

    def is_finished(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self.end_tokens

    def reference(self, problem: Problem) -> str:
        """The reference solution as a response, ending in its answer. Empty if there is none."""
        if not problem.solution or problem.kind == "open" or not (problem.answer or problem.tests):
            return problem.solution
        if problem.kind in ("code", "program"):
            return f"```python\n{problem.solution}\n```"
        if states_answer(problem.solution.rpartition("\n")[2]):
            return problem.solution
        answer = problem.shown_answer
        if re.search(r"[\\^_]", answer):
            answer = f"${answer}$"
        return problem.solution + "\n" + self.config.answer_format.replace("{answer}", answer)

    def room(self, prompt: Tokens) -> int:
        """How many tokens a response to this prompt may have."""
        return min(self.config.response_tokens, self.config.max_tokens - len(prompt))

    def _apply_template(self, messages: Sequence[Message], **changes: Any) -> str:
        turns: list[Any] = list(messages)
        if self._in_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        options = self.config.template_arguments | changes | {"tokenize": False}
        template = self.tokenizer.get_chat_template(tools=options.get("tools"))
        if "strftime_now" in template:
            day = datetime.fromisoformat(self.config.date)
            fields = {code: day.strftime(code) for code in re.findall("%-?[A-Za-z]", template)}
            options |= {"chat_template": _FIXED_CLOCK + template, "date_fields": fields}
        return str(self.tokenizer.apply_chat_template(turns, **options))

    def _find_how_to_ask(self) -> None:
        """Some templates walk a turn's content as a list of parts, and make nothing of a string, with no error."""
        cause = "drops the question, or prompt.system"
        for in_parts in (False, True):
            self._in_parts = in_parts
            try:
                text = self._rendered([{"role": "user", "content": _SLOT}], checks=False)
            except (TemplateError, TypeError) as error:
                cause = cause if in_parts else f"fails with `{error}`"
                continue
            if _SLOT in text and (self.config.system or "").strip() in text:
                return
        raise UserError(f"the model's chat template {cause}; give your own as prompt.template")

    def _try_roles(self, roles: tuple[str, ...]) -> str | None:
        """What the template does wrong to messages of these roles. Many pass over a role that they do not know."""
        marks = [f"{_SLOT}{place}{_SLOT}" for place in range(len(roles))]
        try:
            text = self._apply_template(
                [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)],
                add_generation_prompt=True,
            )
        except (TemplateError, TypeError) as error:
            return f"fails with `{error}`"
        dropped = [role for role, mark in zip(roles, marks, strict=True) if mark not in text]
        return f"drops a message of the role `{dropped[0]}`" if dropped else None

    def _check_roles(self, messages: Sequence[Message]) -> None:
        """Calls and results are checked with the tool format, so the turns that hold them are left out here."""
        roles = [turn["role"] for turn in messages]
        if any(turn["role"] == "tool" or "tool_calls" in turn for turn in messages):
            roles = [role for role, _ in groupby("assistant" if role == "tool" else role for role in roles)]
        if fault := self._fault_with(tuple(roles)):
            raise UnwritableError(f"the model's chat template {fault}; give such a message a role that it takes")

    def render(self, messages: Sequence[Message], tools: Sequence[Message] = (), **changes: Any) -> str:
        """A conversation as text, up to where the model writes. Raises `UnwritableError` if a message would be lost."""
        try:
            return self._rendered(messages, tools, **changes)
        except TemplateError as error:
            raise UnwritableError(f"the model's chat template fails with `{error}`") from None

    def _rendered(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), checks: bool = True, **changes: Any
    ) -> str:
        if self.config.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.config.system}, *messages]
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in messages):
            messages, options = self.tool_format.offering(messages, tools)
            changes |= options
        if self.is_chat:
            if checks:
                self._check_roles(messages)
            return self._apply_template(messages, add_generation_prompt=True, **changes)
        template = self.config.template or PLAIN_TEMPLATE
        return "".join(
            template.replace("{question}", turn["content"]) if turn["role"] == "user" else turn["content"] + "\n\n"
            for turn in messages
        )

    def _end_of_turn(self) -> int:
        """Some chat models close a turn with another token than the tokenizer's EOS."""
        if self.is_chat:
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _SLOT}]
            closing = self._apply_template(turns).rpartition(_SLOT)[2]
            for token in self.encode(closing):
                if token in self.end_tokens:
                    return token
        eos = self.tokenizer.eos_token_id
        return int(min(self.end_tokens) if eos is None else eos)


def messages_for(question: Question, config: PromptConfig, hint: str = "") -> list[Message]:
    """The system message, the examples, the problem's earlier turns, and its question."""
    instruction = next(
        text for text in (config.instruction, question.instruction, INSTRUCTIONS[question.kind]) if text is not None
    )

    def asking(*parts: str) -> tuple[str, str]:
        return "user", "\n".join(filter(None, [*parts, instruction]))

    own = [turn for turn in question.earlier[:1] if turn[0] == "system"]
    system = own or ([] if config.system is None else [("system", config.system)])
    shots = [turn for shown in config.examples for turn in (asking(shown.question), ("assistant", shown.solution))]
    asked = asking(with_choices(question), hint and f"A solution begins:\n{hint}")
    turns = [*system, *shots, *question.earlier[len(own) :], asked]
    return [{"role": role, "content": content} for role, content in turns]


def with_choices(question: Question) -> str:
    options = (f"({letter}) {choice}" for letter, choice in zip(LETTERS, question.choices, strict=False))
    return "\n".join([question.text, *options])
