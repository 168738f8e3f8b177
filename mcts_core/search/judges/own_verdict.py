"""The `self` judge: the policy's own verdict, read from the probabilities of its next token. Nothing is decoded.

The response comes last in the prompt, so all the steps of a tree share the rest as a cached prefix.
"""

import math

from mcts_core.config.effects import Judges
from mcts_core.config.search import JudgeSettings
from mcts_core.engine import Tokens
from mcts_core.search.judges.judge import Assessment, Attempt, JudgeContext, JudgeKind
from mcts_core.text.prompts import with_choices

INSTRUCTION = "Check the proposed solution, which may be unfinished. Reply Yes if it is correct so far, else No."


class Settings(JudgeSettings):
    show_reference: Judges[bool] = True
    """Show the policy the reference solution when it judges. Never done in evaluation."""
    instruction: Judges[str | None] = None
    """What the policy is asked when it judges."""


class SelfJudge:
    """Asks the policy a question about a response, and scores it by the expected value of the reply's first word.

    `words` gives the value of each word that counts.
    """

    def __init__(self, context: JudgeContext, instruction: str, question: str, words: dict[str, float]) -> None:
        self.engine = context.engine
        self.prompter = context.prompter
        self.config = context.config.judge.narrowed_to(Settings)
        self.instruction = self.config.instruction or instruction
        self.closing = f"\n\n{question}"
        self.token_values: dict[int, float] = {}
        for word, value in words.items():
            for spelling in (word, " " + word):
                first = self.prompter.encode(spelling)[0]
                if self.prompter.piece(first).strip():  # a lone space begins every verdict alike
                    self.token_values[first] = value
        self._frames: dict[tuple[str, str], tuple[Tokens, Tokens]] = {}

    def prompt(self, attempt: Attempt) -> Tokens:
        """The tokens that the policy reads to judge: the response, without its end token, inside the frame."""
        head, tail = self._frame(attempt)
        response = attempt.response[:-1] if self.prompter.is_finished(attempt.response) else attempt.response
        return head + response + tail

    async def assess(self, attempt: Attempt) -> Assessment | None:
        prompt = self.prompt(attempt)
        if len(prompt) >= self.prompter.config.max_tokens:
            return None
        logprobs = await self.engine.score_next(prompt, list(self.token_values), affinity=attempt.question.key)
        score = sum(math.exp(lp) * value for lp, value in zip(logprobs, self.token_values.values(), strict=True))
        return Assessment(score=score, confidence=score)

    def _frame(self, attempt: Attempt) -> tuple[Tokens, Tokens]:
        """The tokens before and after the response in the judging prompt. They are cached for each problem."""
        labels = attempt.labels if self.config.show_reference else None
        earlier = "".join(f"{role.capitalize()}: {text}\n" for role, text in attempt.question.earlier)
        key = (earlier + with_choices(attempt.question), (labels.reference or labels.answer) if labels else "")
        if key not in self._frames:
            if len(self._frames) > 4096:
                self._frames.clear()
            parts = [self.instruction, f"Problem:\n{key[0]}", key[1] and f"Reference:\n{key[1]}", "Proposed:\n"]
            self._frames[key] = self.prompter.around("\n\n".join(filter(None, parts)), self.closing)
        return self._frames[key]


own_verdict = JudgeKind(
    lambda context: SelfJudge(context, INSTRUCTION, "Correct?", {"Yes": 1, "yes": 1}),
    Settings,
    on_open_prompts="graded",
)
