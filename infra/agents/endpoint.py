"""An OpenAI-compatible endpoint for chat completions."""

import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

from mcts_core.errors import RefusedRequestError
from mcts_core.text.chat import Reply
from mcts_core.text.requests import Request, read_request

Responder = Callable[[Request], Awaitable[Reply]]
"""Gives a request its reply, or raises `RefusedRequestError`."""
MODEL_NAME = "policy"  # a request may name any model, and gets this one
LARGEST_BODY = 1 << 25


class Endpoint:
    """One server, with a `base_url` for each responder."""

    def __init__(self) -> None:
        self._responders: dict[str, Responder] = {}
        self._origin = ""
        app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors_as_json])
        for base in ("/v1", "/{secret}/v1"):
            app.router.add_post(f"{base}/chat/completions", self._complete)
            app.router.add_get(f"{base}/models", self._list_models)
        # With no access log, since an address is a secret.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=4096).start()
        self._origin = f"http://{host}:{self._runner.addresses[0][1]}"

    def add(self, responder: Responder, is_secret: bool = True) -> str:
        """The `base_url` at which the responder now answers. A secret one cannot be guessed."""
        url = f"{self._origin}/{secrets.token_urlsafe(24)}/v1" if is_secret else f"{self._origin}/v1"
        self._responders[url] = responder
        return url

    def remove(self, base_url: str) -> None:
        del self._responders[base_url]

    async def close(self) -> None:
        await self._runner.cleanup()

    def _responder_for(self, http: web.Request) -> Responder:
        parts = (self._origin, http.match_info.get("secret"), "v1")
        responder = self._responders.get("/".join(filter(None, parts)))
        if not responder:
            raise web.HTTPGone(reason="no episode is running at this address")
        return responder

    async def _list_models(self, http: web.Request) -> web.Response:
        self._responder_for(http)
        model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "mcts-dpo"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, http: web.Request) -> web.Response:
        try:
            body = json.loads(await http.read())
        except (ValueError, RecursionError):
            raise RefusedRequestError("the body is not JSON") from None
        reply = await self._responder_for(http)(read_request(body))
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        head["model"] = body.get("model") or MODEL_NAME
        if not body.get("stream"):
            choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish, "logprobs": None}
            return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)})
        chunks = _chunks(reply, (body.get("stream_options") or {}).get("include_usage", False))
        events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _usage(reply: Reply) -> dict[str, int]:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _chunks(reply: Reply, with_usage: bool) -> Iterator[dict[str, Any]]:
    """A reply as a stream. It comes in one piece, since a turn's calls can be read only when it is whole."""
    delta = dict(reply.message)
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(delta["tool_calls"])]
    yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish}]}
    if with_usage:
        yield {"choices": [], "usage": _usage(reply)}


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Give each refusal the form from which OpenAI's clients show its cause."""
    try:
        return await handler(request)
    except RefusedRequestError as refusal:
        status, cause = 400, str(refusal)
    except web.HTTPNotFound:
        status, cause = 404, "only POST /chat/completions and GET /models are served; have the client use those"
    except web.HTTPClientError as error:
        status, cause = error.status, error.reason
    return web.json_response({"error": {"message": cause, "type": "invalid_request_error"}}, status=status)
