import json
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from infra.store import ConflictError, cache, open_store
from infra.store.files import Files, patiently
from infra.store.journal import Journal
from infra.store.lease import Lease
from mcts_core.errors import DamagedFileError, LeaseError, UserError
from tests.support.runs import lines


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3")
    return open_store(f"s3://runs/{secrets.token_hex(4)}" if request.param == "s3" else str(tmp_path / "store"))


def test_a_race_has_one_winner(store):
    def attempt(number):
        with suppress(ConflictError):  # as a commit does; a new SeaweedFS answers its first races with errors
            return patiently(lambda: store.swap("commit", b"%d" % number, None))

    with ThreadPoolExecutor(6) as threads:
        [version] = filter(None, threads.map(attempt, range(6)))
    store.swap("commit", b"next", version)
    with pytest.raises(ConflictError):
        store.swap("commit", b"stale", version)
    assert store.read("commit") == b"next"


def test_listings_are_whole_and_stay_inside_their_folder(store):
    keys = {f"a/{number}" for number in range(1010)}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: store.write(key, b""), [*keys, "ab/other"]))
    assert set(store.keys("a")) == keys
    store.delete("a")
    assert list(store.keys("")) == ["ab/other"]
    with pytest.raises(FileNotFoundError):
        store.read("a/1")


def test_files_come_back_whole_or_are_named_as_damaged(store, tmp_path):
    (tmp_path / "in/model").mkdir(parents=True)
    (tmp_path / "in/model/weights").write_bytes(content := secrets.token_bytes(9_000_000))  # a multipart upload
    files = Files(store).put(tmp_path / "in", "x")
    store.write("y/model/weights", content[:-1] + b"?")
    assert (Files(store).get("x", files) / "model/weights").read_bytes() == content
    with pytest.raises(DamagedFileError, match="y/model/weights is damaged: it does not match"):
        Files(store).get("y", files)
    with pytest.raises(DamagedFileError, match="is missing"):
        Files(store).get("z", files)


def test_the_cache_evicts_only_what_no_one_uses(monkeypatch, tmp_path):
    monkeypatch.setenv("MCTS_DPO_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "DISK_SHARE", 0)
    mine, theirs = cache.Cache(), cache.Cache()
    files = [mine.folder(name) / "weights" for name in ("used", "done")]
    for file in files:
        file.write_text("x")
    mine.let_go("done")
    theirs.folder("new")
    assert [file.exists() for file in files] == [True, False]


def test_a_damaged_record_counts_as_unfinished(store):
    journal = Journal(store, "trees")
    journal.add("1", b'{"n": 1}')
    journal.add("2", b'{"n": 2}')
    store.write("trees/2.json", store.read("trees/2.json").replace(b'"n": 2', b'"n": 3'))
    assert journal.finished() == {"1"} and list(journal.records(["1"])) == [b'{"n": 1}']


def test_a_lease_excludes_others_until_it_is_given_back(store):
    with Lease(store, "lease", 60), pytest.raises(LeaseError, match="is advancing"), Lease(store, "lease", 60):
        pass
    with Lease(store, "lease", 60) as second:
        assert second.is_held()


def test_a_lease_passes_on_when_its_holder_is_dead(store):
    code = "from infra.store import *; from infra.store.lease import *; "
    code += f"Lease(open_store({store.address!r}), 'lease', 999).__enter__()"
    subprocess.run([sys.executable, "-c", code], check=True)
    with Lease(store, "lease", 60) as lease:
        lease.confirm()


def test_a_silent_holder_elsewhere_loses_its_lease_and_learns_of_it(store):
    with Lease(store, "lease", 999) as first:
        holder = json.loads(store.read("lease")) | {"machine": "another"}
        store.write("lease", json.dumps(holder).encode())
        assert first.is_held()
        store.write("lease", json.dumps(holder | {"expires": 0}).encode())
        with Lease(store, "lease", 999), pytest.raises(LeaseError, match="lost its lease"):
            first.confirm()


@pytest.mark.slow
def test_problems_in_s3_and_a_wrong_secret(s3, cli, monkeypatch):
    open_store("s3://runs/data").write("mine.csv", b"question,answer\n1+1?,2\n")
    assert lines(cli("data", "show", "s3://runs/data/mine.csv").out)[0]["answer"] == "2"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="S3 refused"):
        open_store("s3://runs/data").read("mine.csv")
