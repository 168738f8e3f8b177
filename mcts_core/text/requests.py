"""A request for a chat completion, as OpenAI's clients send it, and its messages in the form that templates take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from mcts_core.environment import Message, result_text
from mcts_core.errors import RefusedRequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# They ask for nothing of the reply.
_LABELS = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
_Stop = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True, slots=True)
class Request:
    """What an agent asks of the model. Two requests are equal if the same reply would do for both."""

    messages: list[Message]
    """As they were sent."""
    tools: list[Message] = field(default_factory=list)
    """The schemas of the tools that the reply may call."""
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    one_call: bool = False
    """Whether the reply may call only one tool."""
    sampling: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Those of `temperature`, `top_p` and `seed` that it gives. In a search, the search chooses them."""


class _Body(BaseModel, extra="forbid"):
    """Every field that can be honoured, with the values that can."""

    messages: list[Message] = Field(min_length=1)
    model: str = ""
    tools: list[Message] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    stop: list[_Stop] | _Stop = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int = 0
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool] = {}
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)
    logit_bias: dict[str, float] = Field(default={}, max_length=0)
    response_format: dict[Literal["type"], Literal["text"]] = {}
    modalities: list[Literal["text"]] = []


def read_request(body: Any) -> Request:
    """The request in a JSON body. Raises `RefusedRequestError` for a field or a value that cannot be honoured."""
    if not isinstance(body, dict):
        raise RefusedRequestError("the body must be a JSON object")
    try:
        read = _Body(**{name: value for name, value in body.items() if value is not None and name not in _LABELS})
    except ValidationError as error:
        first = error.errors()[0]
        cause = "is not supported" if first["type"] == "extra_forbidden" else f"cannot be honoured: {first['msg']}"
        raise RefusedRequestError(f"`{first['loc'][0]}` {cause}") from None
    for tool in read.tools:
        about = tool.get("function")
        if tool.get("type") != "function" or not isinstance(about, dict) or not isinstance(about.get("name"), str):
            raise RefusedRequestError("each of `tools` must be of the type `function`, and have a name")
        parameters = about.get("parameters") or {}
        if not (isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)):
            raise RefusedRequestError("a tool's `parameters` must be a JSON schema")
    return Request(
        read.messages,
        read.tools if read.tool_choice == "auto" else [],
        (read.stop,) if isinstance(read.stop, str) else tuple(read.stop),
        read.max_completion_tokens or read.max_tokens,
        not read.parallel_tool_calls,
        read.model_dump(include={"temperature", "top_p", "seed"}, exclude_unset=True),
    )


def for_template(messages: Sequence[Message]) -> list[Message]:
    """Messages as Transformers has them: text as one string, arguments as objects, and each result with a name."""
    names: dict[Any, str] = {}
    converted = []
    for given in messages:
        role = _ROLES.get(str(given.get("role")))
        if not role:
            raise RefusedRequestError(f"a message's role must be one of {', '.join(_ROLES)}")
        message = {"role": role, "content": _text(given.get("content"))}
        if thought := _text(given.get("reasoning_content") or given.get("reasoning")):
            message["reasoning_content"] = thought
        calls = given.get("tool_calls") or []
        if not isinstance(calls, list):
            raise RefusedRequestError("`tool_calls` must be a list")
        made: dict[str, Any] = {"tool_calls": [_call(call) for call in calls]} if calls else {}
        names |= {str(call.get("id")): call["function"]["name"] for call in calls}
        if role == "tool":
            message["name"] = names.get(str(given.get("tool_call_id"))) or str(given.get("name") or "")
        converted.append(message | made)
    return converted


def _text(content: Any) -> str:
    def refuse(_: object) -> str:
        raise ValueError

    try:
        text = result_text(content or "", refuse)
        text.encode()
    except ValueError:
        raise RefusedRequestError("a message holds something other than text, such as an image") from None
    return text


def _call(call: Any) -> Message:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (TypeError, KeyError, ValueError, RecursionError):
        name = arguments = None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise RefusedRequestError("each of `tool_calls` needs a name, and its arguments as a JSON object")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
