"""Services that say no. SeaweedFS cannot be made to give these replies, so a small server on loopback gives them."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from infra.data.chat_endpoint import ChatEndpoint
from infra.processes.children import answers
from infra.store import check_conditional_writes, open_store
from mcts_core import Problem, UserError
from mcts_core.config.practice import PracticeConfig
from mcts_core.errors import MctsDpoError, StoreError
from tasks.practice import ask_for_tests
from tests.support.runs import opened
from tests.support.writer import adder


@contextmanager
def serving(reply):
    """`reply` gets the request and its body, and gives a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            status, text = reply(self, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            for header in (("Content-Length", len(text)), ("ETag", '"tag"')):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def bucket(monkeypatch):
    @contextmanager
    def bucket(reply):
        with serving(reply) as url:
            monkeypatch.setenv("AWS_ENDPOINT_URL", url)
            yield open_store("s3://runs/a")

    return bucket


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (403, "AccessDenied", UserError),
        (400, "ExpiredToken", UserError),
        (501, "NotImplemented", UserError),
        (503, "SlowDown", StoreError),
    ],
)
def test_a_refused_upload_is_no_outage(bucket, tmp_path, status, code, kind):
    (tmp_path / "file").write_text("x")
    reply = status, f"<Error><Code>{code}</Code><Message>its own words</Message></Error>"
    with bucket(lambda *_: reply) as store, pytest.raises(kind, match=f"{code}: its own words"):
        store.upload("key", tmp_path / "file")


def test_a_deletion_that_fails_inside_a_200_is_noticed(bucket):
    listing = "<ListBucketResult><Contents><Key>a/old/x</Key></Contents></ListBucketResult>"
    failed = "<DeleteResult><Error><Key>a/old/x</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    with bucket(lambda request, _: (200, listing if request.command == "GET" else failed)) as store:
        with pytest.raises(UserError, match="AccessDenied"):
            store.delete("old")
        assert list(store.keys("old")) == ["old/x"]


@pytest.mark.parametrize(("setting", "sent"), [("when_supported", True), ("when_required", False)])
def test_checksums_follow_the_users_setting(bucket, monkeypatch, tmp_path, setting, sent):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    (tmp_path / "file").write_text("x")
    headers = []
    with bucket(lambda request, _: headers.append(str(request.headers).lower()) or (200, "")) as store:
        store.upload("key", tmp_path / "file")
    assert ("crc32" in headers[0]) == sent


def test_a_store_that_ignores_if_match_is_refused(bucket):
    held = {}

    def reply(request, body):
        if request.command == "PUT" and held and request.headers["If-None-Match"]:
            return 412, "<Error><Code>PreconditionFailed</Code></Error>"
        held.update({"text": body.decode()} if request.command == "PUT" else {})
        return 200, held["text"] * (request.command == "GET")

    with bucket(reply) as store, pytest.raises(UserError, match="ignores If-Match"):
        check_conditional_writes(store)


@pytest.mark.slow
def test_a_folder_made_in_a_console_is_an_empty_place(s3):
    store = open_store("s3://runs/made-by-hand")
    store.client.put_object(Bucket="runs", Key="made-by-hand/", Body=b"")
    check_conditional_writes(store)
    with opened(store.address) as run:
        assert run.record.header["id"]


def test_a_port_that_speaks_no_http_does_not_answer():
    def garble(listener):
        with listener.accept()[0] as connection:
            connection.recv(9999)
            connection.sendall(b"nonsense\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=garble, args=(listener,), daemon=True).start()
        assert not answers(f"http://127.0.0.1:{listener.getsockname()[1]}")


def practice(url, **settings):
    return PracticeConfig(pool="x", base="x", endpoint=f"{url}/v1", model="m", count=1, retry_seconds=0, **settings)


def test_replies_that_are_cut_off_failed_or_filtered_cost_no_more_than_they_must(tmp_path):
    problems = [Problem("", "code", adder(n)["text"], solution=adder(n)["code"]) for n in (1, 2, 3)]
    asked = []

    def reply(_, content):
        body = json.loads(content)
        items = json.loads(body["messages"][0]["content"].rpartition("\n")[2])
        asked.append([item["function"] for item in items])
        if len(asked) == 1:
            return 200, json.dumps({"error": {"message": "overloaded"}})
        if "add_2" in asked[-1]:
            return 400, json.dumps({"error": {"code": "content_filter"}})
        whole = json.dumps({"problems": [{"id": item["id"], "tests": []} for item in items]})
        cut = "add_3" in asked[-1] and body["max_completion_tokens"] < 99
        return 200, json.dumps(
            {
                "choices": [
                    {"message": {"content": whole[: 9 if cut else None]}, "finish_reason": "length" if cut else "stop"}
                ]
            }
        )

    with serving(reply) as url, opened(tmp_path / "run") as run:
        found = [len(ask_for_tests(run, practice(url, reply_tokens=limit), problems, {})) for limit in (50, 50, 100)]
    assert found == [1, 1, 2] and asked.count(["add_3"]) == 2 and asked.count(["add_1"]) == 1


def test_a_page_for_maintenance_uses_up_no_attempt_and_a_long_batch_is_asked_for_in_parts(tmp_path):
    problems, down = [Problem("", "code", adder(n)["text"], solution=adder(n)["code"]) for n in (1, 2)], [True]

    def reply(_, content):
        items = json.loads(json.loads(content)["messages"][0]["content"].rpartition("\n")[2])
        message = {"content": json.dumps({"problems": [{"id": items[0]["id"], "tests": []}]})}
        choice = {"message": message, "finish_reason": "length" if len(items) > 1 else "stop"}
        return 200, "<html>Back soon</html>" if down else json.dumps({"choices": [choice]})

    with serving(reply) as url, opened(tmp_path / "run") as run:
        with pytest.raises(MctsDpoError, match="Back soon"):
            ask_for_tests(run, practice(url), problems, {})
        down.clear()
        assert len(ask_for_tests(run, practice(url), problems, {})) == 2


def test_the_proxy_is_used(monkeypatch):
    paths, done = [], json.dumps({"choices": [{"message": {"content": "through"}}]})
    with serving(lambda request, _: paths.append(request.path) or (200, done)) as proxy:
        for name, value in (("http_proxy", proxy), ("no_proxy", "")):
            monkeypatch.setenv(name, value)
        # The same server of ours, by another of its names, so that nothing else could be reached.
        target = proxy.replace("127.0.0.1", "127.1")
        assert asyncio.run(ChatEndpoint(practice(target, retries=0)).ask("", {}, 0)).content == "through"
    assert paths == [f"{target}/v1/chat/completions"]
