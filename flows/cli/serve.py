"""`serve`: an OpenAI-compatible endpoint for a trained model."""

import threading

from flows.cli.arguments import Settings, Trust
from infra import models
from infra.agents.conversations import Conversations
from infra.agents.endpoint import Endpoint
from infra.runs.resolving import resolve_model
from infra.runs.trust import ENGINE, config_of
from infra.workbench import Workbench
from mcts_core.errors import UserError


def serve(
    model: str, /, *, port: int = 8000, host: str = "127.0.0.1", trust: Trust = False, settings: Settings
) -> None:
    """
    Args:
        model: A run, for its champion; RUN@ROUND; a model's folder, or its name on the hub.
        port: 8000 by default. With 0, any free one.
        host: Loopback by default. The endpoint asks for no key, so whoever reaches it can use the model.
    """
    config = config_of(model, settings, ENGINE, trust)
    folder = resolve_model(model, trust)
    with Workbench(config) as bench:
        endpoint = Endpoint()
        try:
            bench.wait(endpoint.start(host, port))
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {host}:{port}: {error}") from None
        try:
            engine = bench.serve(folder)
            prompter = models.load_prompter(folder, config.prompt).within(getattr(engine, "longest", None))
            print(endpoint.add(Conversations(engine, prompter).respond, is_secret=False), flush=True)
            threading.Event().wait()  # until Ctrl-C
        finally:
            bench.wait(endpoint.close())
