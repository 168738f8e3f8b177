"""Settings for problems, prompts and grading."""

import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from mcts_core.config.effects import Changes, Free, Grades, Prepares, Value, When
from mcts_core.config.section import NAMES_CODE, OneOrMany, Options, Section, Url, as_list

Kind = Literal["math", "choice", "code", "program", "text", "gym", "custom", "open"]
RowReader = Literal["agent", "grader"] | None  # the user's code that is handed each row, if any is
Role = Literal[
    "id", "question", "context", "answer", "solution", "choices", "tests", "setup", "group", "subject", "level"
]


class Source(Section):
    """One origin of rows. A plain string stands for `{source: STRING}`."""

    source: Url
    """A known name, a file, a folder, `s3://...` (a prefix ends in `/`), `hf:OWNER/SET`, `reasoning-gym:TASK`, or your
    own function, as `file.py:name`."""
    options: Options = {}
    """The options of that function or task."""
    name: str | None = None
    """What reports call it. By default, the name or the file's stem."""
    subset: str | None = None
    """A hub set's configuration, or a workbook's sheet."""
    split: str | None = None
    """A hub set's split. By default, the one that matches its use."""
    proportion: float | None = Field(default=None, gt=0, le=1000)
    """The share to take. Above 1, and up to 1,000: whole copies, plus a seeded remainder."""
    count: PositiveInt | None = None
    """The number of rows to take."""
    kind: Kind | None = None
    """The kind of problem. By default, read from the columns."""
    columns: dict[Role, str] = {}
    """Columns whose names are not recognised, as `{question: Frage}`."""
    encoding: str | None = None
    """A text file's encoding, where it cannot be told."""
    index_from: Literal[0, 1] | None = None
    """Where multiple-choice answers are numbers: the number of the first option."""
    prefer: Literal["helpful", "safe"] = "helpful"
    """Which of PKU-SafeRLHF's two rankings gives the pairs."""
    grading: Options = {}
    """Settings of `grading` for this source's problems alone. With a `function` of its own, it inherits none of the
    run's `weights`, `options` and `threshold`."""
    environment: Options = {}
    """Settings of `environment` for its problems alone."""
    prompt: Options = {}
    """Settings of `prompt` for its problems alone."""

    @property
    def own_settings(self) -> dict[str, Options]:
        """Those of the three sections that it sets anything in. A source that has any is a task of its own."""
        sections = {"grading": self.grading, "environment": self.environment, "prompt": self.prompt}
        return {name: values for name, values in sections.items() if values}

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if self.proportion and self.count:
            raise ValueError("give a proportion or a count, not both")
        return self

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialise: Any) -> Any:
        fields = type(self).model_fields
        return {name: value for name, value in serialise(self).items() if value != fields[name].default}


Sources = Annotated[list[Source], OneOrMany, NAMES_CODE]


class DataConfig(Section):
    train: Annotated[Sources, Changes("prepare")] = []
    """Problems to search. They are looked at again before each round, so rows and sources can be added."""
    validation: Prepares[Sources] = []
    """Problems that pick the best round. By default, set aside from `train`."""
    test: Prepares[Sources] = []
    """Problems that only report; each source is one test set. By default, set aside from `train`."""
    guard: Prepares[Sources] = []
    """Problems that the model must not forget. A round that is significantly worse on them cannot be the best."""
    validation_size: Prepares[NonNegativeInt] = 200
    """How many to set aside when there is no validation source; at most a fifth of `train`."""
    test_size: Prepares[NonNegativeInt] = 200
    """How many to set aside when there is no test source; at most a fifth of `train`."""
    frozen: Prepares[Url | None] = None
    """A frozen set (another run, or the result of `data build`) to use in place of the sources."""
    task_columns: Prepares[list[str] | None] = None
    """With your own reward or environment: the columns that, with the prompt, make a task. Rows that agree in them are
    the same task, whatever their other columns say. A dotted name reaches into a nested field."""
    seed: Prepares[int] = 0
    """Seeds selection and splits. It is apart from the run's seed, so that runs share their held-out problems."""
    near_match: Prepares[float] = Field(default=0.8, gt=0, le=1)
    """Word-trigram Jaccard similarity at which a training problem counts as a held-out one."""

    @property
    def sources(self) -> list[Source]:
        return [*self.train, *self.validation, *self.test, *self.guard]


class Example(Section):
    question: str
    solution: str


class PromptConfig(Section):
    template: Prepares[str | None] = None
    """A plain template that holds `{question}`. By default, the model's chat template."""
    template_arguments: Prepares[dict[str, JsonValue]] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    date: Prepares[str] = "2026-01-01"
    """The day that a chat template takes for today, so that a prompt is the same whenever it is made."""
    call_form: Prepares[Literal["own", "json", "simple"]] = "own"
    """How tools are called: in the model's `own` form, if its template has one; in that only if it is `json`; or always
    in the `simple` form, `CALL name {...}`."""
    system: Prepares[str | None] = None
    """The system message, or the text before a plain prompt."""
    instruction: Prepares[str | None] = None
    """Text after each question. By default, a sentence that suits the kind of problem."""
    examples: Prepares[list[Example]] = []
    """Few-shot examples, each a `question` and a `solution`."""
    answer_format: Prepares[str] = "The answer is {answer}."
    """The statement added to a reference solution that ends without one."""
    stop: Prepares[Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany]] = Field(
        default=["\nQuestion:"], max_length=24
    )
    """Text that starts a new question, and so ends a response."""
    max_tokens: Prepares[PositiveInt] = 1024
    """The limit on prompt plus response."""
    response_tokens: Prepares[PositiveInt] = 512
    """The limit on a response, in search and in evaluation."""

    @field_validator("date")
    @classmethod
    def _is_a_day(cls, day: str) -> str:
        return datetime.date.fromisoformat(day).isoformat()

    @field_validator("template")
    @classmethod
    def _has_question(cls, template: str | None) -> str | None:
        if template is not None and "{question}" not in template:
            raise ValueError("must hold {question}")
        return template


_WITH_OWN_GRADER = When("with `grading.function`", lambda config: config.in_any_task("grading.function"))
Rewards = Annotated[Grades[Value], _WITH_OWN_GRADER]
_WITH_OWN_REWARD = When("with your own reward, environment or agent", lambda config: config.in_any_task("keeps_rows"))
_FORM_GIVEN = When("where it is set", lambda config: config.grading.completions)
JUDGE = "judge"  # the built-in grading function
_WITH_JUDGE = When("with `grading.function=judge`", lambda config: config.in_any_task("grading.asks_judge"))
Asks = Annotated[Grades[Value], _WITH_JUDGE]


class SandboxConfig(Section):
    seconds: Grades[PositiveFloat] = 10
    """A program's time limit, for every 200 tests."""
    memory_mb: Grades[PositiveInt] = 1024
    """The address space of each process, and the size of the scratch folder."""
    processes: Grades[PositiveInt] = 16
    """How many processes and threads a program may have."""
    output_kb: Grades[PositiveInt] = 64
    """How much a program may print."""
    unsafe_run_without_sandbox: Free[bool] = False
    """Run model-written code with your own rights, files and network."""


class RubricConfig(Section):
    endpoint: Asks[Url | None] = None
    """An OpenAI-compatible API, up to and including `/v1`. Its key is read from `$OPENAI_API_KEY`."""
    model: Asks[str | None] = None
    """The model that judges."""
    rubric: Asks[str | None] = None
    """What makes a response good, in words. The judge scores it from 0 to 10, and the reward is a tenth of that."""
    options: Asks[Options] = {"temperature": 0}
    """Further fields of each request. Some reasoning models refuse a temperature; give them `{}`."""


class GradingConfig(Section):
    seconds: Grades[PositiveFloat | None] = None
    """The time limit on grading one response. By default 5 for our own graders, 30 for your function, and 300 for
    `judge` and for an `async` function."""
    function: Grades[Annotated[str | list[str] | None, NAMES_CODE]] = None
    """Your own grader, `module:name` or `file.py:name`, such as `name(response, problem)`. A reward function for
    TRL or verl works too, and `judge` asks a model. The rewards of a list are added up."""
    weights: Rewards[list[float]] = []
    """A factor for each of them. By default 1."""
    options: Rewards[Options] = {}
    """Their options."""
    completions: Annotated[
        Literal["text", "messages"] | None, Changes("search", "evaluate", how="rounding", when=_FORM_GIVEN)
    ] = None
    """The form in which a function for TRL gets prompts and completions. By default, that of the row's prompt."""
    threshold: Grades[float | None] = None
    """The least reward that counts as correct, and at which a search stops. Without one, a reward is neither right nor
    wrong, and there is no accuracy."""
    cut_off: Annotated[Grades[Literal["graded", "lowest"]], _WITH_OWN_REWARD] = "graded"
    """Whether your reward grades a response that is cut off or never leaves its thinking, or that earns the lowest."""
    lowest_reward: Rewards[float] = 0
    """What it earns with `cut_off=lowest`. Where a graded response beside it earns less, it earns that."""
    processes: Free[PositiveInt] = 1
    """How many processes run your plain functions. More than one suits a slow function that keeps no state."""
    calls: Free[PositiveInt] = 64
    """Calls at once to `judge` and to `async` functions."""
    retries: Free[NonNegativeInt] = 12
    """Further tries of such a call, after a rate limit, a server's error or a lost connection."""
    retry_seconds: Free[NonNegativeFloat] = 1
    """The wait before the first of them. It doubles each time, up to two minutes."""
    judge: RubricConfig = RubricConfig()
    sandbox: SandboxConfig = SandboxConfig()

    @property
    def functions(self) -> list[str]:
        return list(as_list(self.function or None))

    @property
    def asks_judge(self) -> bool:
        return JUDGE in self.functions

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.weights and len(self.weights) != len(self.functions):
            raise ValueError(f"has {len(self.weights)} weights for {len(self.functions)} functions")
        if JUDGE in self.functions and not (self.judge.endpoint and self.judge.model and self.judge.rubric):
            raise ValueError("the function `judge` needs grading.judge.endpoint, .model and .rubric")
        return self
