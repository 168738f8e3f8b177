"""Real MCP servers as the tools of our own loop."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from infra.processes.children import free_port
from infra.workbench import Workbench
from mcts_core.environment import Call
from mcts_core.errors import MctsDpoError, PluginError, UserError
from mcts_core.text.arguments import fault_in
from tests.support.acting import PROBLEM, call, calls_to, config_with, grow, in_turn, two_additions
from tests.support.needs import ROOT
from tests.support.services import wait_for

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_till.py")]
SUM = replace(PROBLEM, kind="math", answer="7")


def servers(*given):
    return f"environment.mcp={json.dumps(given)}"


def toolset(*settings):
    with Workbench(config_with(*settings, factory=None)) as bench:
        return bench.wait(bench.environment.toolsets())[""]


def test_a_command_is_started_for_each_episode_and_so_can_be_branched(prompter):
    tree = grow(prompter, two_additions, servers(COMMAND), "search.leaves=3", factory=None, problem=SUM)
    assert tree.tool_use["replayed"] and len(tree.leaves()) == 3
    for leaf in tree.leaves():
        first, second = calls_to(tree, leaf)
        assert int(second.result) == first.arguments["amount"] + second.arguments["amount"]
    assert "Adds an amount" in prompter.decode(tree.prompt) and '"$defs"' in prompter.decode(tree.prompt)


def test_a_server_at_a_url_is_shared_and_so_is_not_branched_unless_the_user_says_so(prompter):
    port = free_port()
    setting = servers(f"http://127.0.0.1:{port}/mcp")
    with pytest.raises(MctsDpoError, match="cannot reach the MCP server") as refusal:
        toolset(setting)
    assert not isinstance(refusal.value, PluginError)  # so the stage is tried again

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*COMMAND, str(port)]) as server:
        try:
            wait_for(is_up)
            assert toolset(setting, "environment.branching=replay").branching == "replay"
            policy = in_turn(call("add", amount=3), call("weigh", coin={"worth": 9}))
            tree = grow(
                prompter, policy, setting, "search.strategy=sample", "search.leaves=1", factory=None, problem=SUM
            )
        finally:
            server.kill()
    added, weighed = calls_to(tree, tree.final)
    assert added.result == "3"  # no trial has made a call before it
    assert weighed.failure == "exception" and "no coin is worth 9" in weighed.result


def test_a_destructive_tool_forbids_branching_and_a_command_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("TILL_IS_REAL", "1")
    assert toolset(servers(COMMAND)).branching == "never"
    with pytest.raises(PluginError, match="`no-such-server` did not start"):
        toolset(servers(["no-such-server"]))
    with pytest.raises(UserError, match="a command as a list of its own"):
        toolset(servers(*COMMAND))


def test_an_argument_may_have_a_field_that_is_named_type():
    item = {"type": "object", "properties": {"type": {"type": "string"}}, "additionalProperties": False}
    schemas = [{"function": {"name": "put", "parameters": {"properties": {"item": item}}}}]
    assert [bool(fault_in(Call("put", {"item": {"type": given}}), schemas)) for given in ("x", 1)] == [False, True]
