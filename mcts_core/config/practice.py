"""Settings of `mcts-dpo data build`."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from mcts_core.config.data import SandboxConfig, Source
from mcts_core.config.section import Section, Url


class PracticeConfig(Section):
    pool: Source
    """Code problems with reference solutions."""
    base: Url
    """The frozen set to add to: a run, or an earlier build."""
    endpoint: Url
    """An OpenAI-compatible API, up to and including `/v1`. Its key is read from `$OPENAI_API_KEY`."""
    model: str
    """The model that writes the tests."""
    count: PositiveInt
    """How many problems to add."""
    oversample: float = Field(default=1.5, ge=1)
    """Candidates for each problem wanted, since some fail."""
    seed: int = 0
    """Seeds the choice of candidates and of mutants."""
    reference_tokens: PositiveInt = 256
    """The longest reference, in tokens of the base set's model."""
    min_tests: int = Field(default=4, ge=4)
    """New, distinct, valid tests that a problem needs."""
    mutants: NonNegativeInt = 8
    """Mutants of each reference to try the new tests on."""
    mutant_seconds: PositiveFloat = 2
    """A mutant that runs longer counts as caught."""
    problems_per_request: PositiveInt = 4
    """Problems in one request."""
    reply_tokens: PositiveInt = 2048
    """The limit on a reply."""
    temperature: NonNegativeFloat = 0.7
    """The sampling temperature."""
    concurrency: PositiveInt = 4
    """Requests in flight."""
    requests_per_minute: PositiveInt = 60
    """The limit on requests."""
    tokens_per_minute: PositiveInt = 200_000
    """The limit on prompt and reply tokens."""
    attempts: PositiveInt = 3
    """Replies that a problem may get before it is given up, if they are refused."""
    retries: NonNegativeInt = 6
    """Further tries of a request that got no reply: a rate limit, a server error or a lost connection."""
    retry_seconds: NonNegativeFloat = 1
    """The wait before the first of them. It doubles each time."""
    request_seconds: PositiveFloat = 600
    """How long one request may take."""
    workers: PositiveInt = 4
    """Sandboxes at once."""
    sandbox: SandboxConfig = SandboxConfig()
