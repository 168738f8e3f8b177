"""Agents that behave well and badly. They use only the standard library, so that they start quickly."""

import json
import os
import random
import sys
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

os.environ["AGENTS_OWN_KEY"] = "planted-agent-key-0815"  # as if from a .env file


def user(text):
    return {"role": "user", "content": text}


def ask(base_url, *messages, seconds=None, **fields):
    body = json.dumps({"messages": messages, **fields}).encode()
    with urllib.request.urlopen(f"{base_url}/chat/completions", body, seconds) as response:
        return json.load(response)["choices"][0]["message"]


def are_all_b(*replies):
    return all("b" in reply["content"] for reply in replies)


def appends(row, base_url):
    first = ask(base_url, user("First?"))
    second = ask(base_url, user("First?"), first, user(f"You said {first['content'][0]}. Second?"))
    return are_all_b(first, second)


def rewrites(row, base_url):
    first = ask(base_url, user("First?"))
    second = ask(base_url, user(f"In short, {first['content'][0]}. Second?"))
    return are_all_b(first, second)


def delegates(row, base_url):
    first = ask(base_url, user("First?"))
    helper = ask(base_url, user("Help?"))
    return are_all_b(first, ask(base_url, user("First?"), first, user(f"It said {helper['content'][0]}.")))


def in_parallel(row, base_url):
    def after_a_while(question):
        time.sleep(random.SystemRandom().random() / 20)  # so that the two come in either order
        return ask(base_url, user(question))

    with ThreadPoolExecutor() as threads:
        return are_all_b(*threads.map(after_a_while, ["Left?", "Right?"]))


def seeded(row, base_url):
    first = ask(base_url, user(f"Ticket {random.random()}?"))
    return are_all_b(first, ask(base_url, user(f"Ticket {random.random()}?")))


def unrepeatable(row, base_url):
    return are_all_b(ask(base_url, user(f"Ticket {uuid.uuid4()}?")))


def drifts(row, base_url):
    """It repeats itself for the trial's replies, and for no others."""
    first = ask(base_url, user("First?"))
    return are_all_b(ask(base_url, user("Second?" if first["content"] == "1" else f"{uuid.uuid4()}?")))


def impatient(row, base_url):
    """Its client gives up before the model has answered, and asks again."""
    with suppress(TimeoutError):
        return are_all_b(ask(base_url, user("First?"), seconds=0.1))
    time.sleep(0.5)  # as clients do
    return are_all_b(ask(base_url, user("First?")))


def with_a_clock(row, base_url):
    """Its tool gives another result each time."""
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"properties": {"zone": True}}}}]
    first = ask(base_url, user("Time?"), tools=tools)
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": str(uuid.uuid4())} for c in first.get("tool_calls", ())
    ]
    return are_all_b(ask(base_url, user("Time?"), first, *results, user("So?"), tools=tools))


def flaky(row, base_url):
    """Of the runs in which the model says `a`, the first fails."""
    if ask(base_url, user("First?"))["content"] == "a":
        with suppress(FileExistsError):
            Path(row["failed"]).touch(exist_ok=False)
            raise ConnectionError
    return True


def returns(row, base_url):
    ask(base_url, user("First?"))
    return row["result"]


def misbehaves(row, base_url):
    if row["fault"] == "silent":
        return 1.0
    reply = ask(base_url, user("First?"))
    match row["fault"]:
        case "hangs":
            time.sleep(600)
        case "raises":
            raise ValueError(f"no such door in {os.environ['AGENTS_OWN_KEY']}")
        case "exits":
            sys.exit(0)
        case "dies":
            os._exit(1)
        case "leaks":
            ask(base_url, user(os.environ["AGENTS_OWN_KEY"]))
        case "leaks_later":
            os.environ["LATE_KEY"] = "planted-late-key-0816"
            ask(base_url, user(os.environ["LATE_KEY"]))
        case "nan":
            return {"reward": float("nan")}
        case "endless":
            try:
                while True:
                    ask(base_url, user("First?"))
            finally:
                Path(row["cleared_up"]).touch()
        case "refused_without_end":
            while True:
                with suppress(urllib.error.HTTPError):
                    ask(base_url, {"role": "nobody"})
    return are_all_b(reply)


def counts(row, base_url):
    """For a whole run: it says a number, and after that whether it was right."""
    with Path(os.environ.get("EPISODES", os.devnull)).open("a+") as log:
        print(row["n"], file=log)
        if log.tell() > int(os.environ.get("STALL_AFTER", 10**9)):
            Path(f"{log.name}.stalled").touch()
            time.sleep(600)
    asked = user(f"Say {int(row['n']) % 3}")
    said = ask(base_url, asked)
    last = ask(base_url, user(f"It was {said['content'][:1]}"))
    return {
        "reward": said["content"] == asked["content"][-1] and last["content"] == "ok",
        "length": len(said["content"]),
    }
