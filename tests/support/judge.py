"""A chat endpoint that scores a response by its length, and fails on request: with a status, or a status and a body."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body)
        fault = next(self.server.faults, None)
        if fault == "drop":
            return self.connection.close()
        with suppress(threading.BrokenBarrierError):
            self.server.gate.wait()
        response = json.loads(body["messages"][1]["content"])["response"]
        content = "I would rather not." if "refuse" in response else f"It says {response}.\nScore: {len(response) % 11}"
        status, reply = fault if isinstance(fault, tuple) else (fault, {"choices": [{"message": {"content": content}}]})
        self.send_response(status or 200)
        self.end_headers()
        return self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def judge_server(faults=(), together=1):
    """It answers no request until `together` of them are waiting. If they never are, `gate.broken` is set."""
    with Server(("127.0.0.1", 0), Judge) as server:
        server.faults, server.asked, server.gate = iter(faults), [], threading.Barrier(together, timeout=30)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
