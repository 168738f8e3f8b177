"""A chat endpoint that writes tests for adders, and fails on request."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def adder(n, name="add"):
    code = f"def {name}_{n}(x):\n    return x + {n}"
    return {
        "text": f"Write a function that adds {n}.",
        "code": code,
        "test_list": [f"assert {name}_{n}(0) == {n}"],
        "task_id": n,
    }


class Writer(BaseHTTPRequestHandler):
    """Rate-limits, garbles, forgets and invents before it answers, and hangs once. Its tests of add_7 are wrong."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = json.loads(body["messages"][0]["content"].rpartition("\n")[2])
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            self.server.hanging.set()
            return time.sleep(3)
        entries = [
            {"id": item["id"], "tests": [f"assert {item['function']}({x}) == {x + n + (n == 7)}" for x in range(1, 6)]}
            for item in asked
            for n in [int(item["function"].rpartition("_")[2])]
        ]
        entries = {"partial": entries[1:], "unknown": [*entries, {"id": "x", "tests": []}]}.get(fault, entries)
        content = '{"problems": [{"id' if fault == "malformed" else json.dumps({"problems": entries})
        if fault not in (429, 500):
            self.server.answered.append((json.dumps(body), fault, [item["id"] for item in asked]))
        reply = {
            "id": f"reply-{len(self.server.answered)}",
            "choices": [{"message": {"content": content}}],
            "usage": {"total_tokens": 10},
        }
        self.send_response(fault if fault in (429, 500) else 200)
        self.send_header("Retry-After", "0.1")
        self.end_headers()
        return self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def writer_server(faults=()):
    with ThreadingHTTPServer(("127.0.0.1", 0), Writer) as server:
        server.faults, server.answered, server.hanging = list(faults), [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
