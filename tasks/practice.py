"""Building a practice set: select, ask for tests, verify, freeze."""

import math
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from infra import models
from infra.data import sources
from infra.data.chat_endpoint import ChatEndpoint
from infra.machine.progress import progress
from infra.run import Run
from infra.runs.record import RunRecord
from infra.sandbox import Bubblewrap
from infra.store.journal import Journal
from mcts_core import records
from mcts_core.config import flatten
from mcts_core.config.practice import PracticeConfig
from mcts_core.engine import for_each
from mcts_core.errors import FinalError, UserError
from mcts_core.grading.code.running import run_tests
from mcts_core.problems import practice
from mcts_core.problems.overlap import BATCH, HeldOut
from mcts_core.problems.selection import in_seeded_order
from mcts_core.problems.splits import TRAIN
from mcts_core.problems.types import Problem
from mcts_core.seeds import derive_seed, fingerprint
from tasks.prepare import copy_frozen, seal_card

ORIGIN = "practice"
TELLING_MUTANTS = 3  # one or two may happen to change nothing
_DECISIVE = {"pool", "base", "model", "count", "oversample", "seed", "reference_tokens", "min_tests"}


@dataclass(frozen=True)
class StoredReply:
    """Refused replies are stored too: they were paid for, and they count against a problem's attempts."""

    problems: list[str]
    response_id: str
    usage: dict[str, Any]
    tests: dict[str, list[str]]
    refused: str = ""
    cut_at: int = 0
    """The limit on tokens that it ran into. Asking again makes sense only with a higher one, or for less."""


def build_settings(config: PracticeConfig) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json", include=_DECISIVE), "build.")


def check_build(config: PracticeConfig, out: str) -> None:
    RunRecord.existing(config.base).require(0, "prepare")
    sources.local_file(config.pool)
    if (frozen := RunRecord(out).get(0, "prepare")) and frozen.settings != build_settings(config):
        raise UserError(
            f"{out} already holds another frozen set, and a frozen set is never overwritten; use a new --out"
        )
    Bubblewrap(config.sandbox).check()


def select(config: PracticeConfig, report: dict[str, Any]) -> list[Problem]:
    base, tally = RunRecord.existing(config.base), Counter[str]()
    taken = {mark for name in base.sets for problem in base.problems(name) for mark in practice.identities(problem)}
    tokenizer = models.load_tokenizer(base.starting_model())

    def fits(reference: str) -> bool:
        return len(tokenizer.encode(reference, add_special_tokens=False)) <= config.reference_tokens

    pool, wanted = sources.problems(config.pool, skipped=tally), math.ceil(config.count * config.oversample)
    fresh = _apart(pool, HeldOut(base.held_out(), base.config.data.near_match), tally)
    candidates = practice.select_candidates(fresh, taken, wanted, config.seed, fits, tally)
    report |= {"pool": tally.total() + len(candidates), "excluded": dict(tally), "candidates": len(candidates)}
    if len(candidates) < config.count:
        raise FinalError(
            f"the pool has only {len(candidates)} fresh candidates of the {config.count} wanted ({dict(tally)}); "
            "nothing was frozen"
        )
    return candidates


def _apart(pool: Iterator[Problem], held_out: HeldOut, tally: Counter[str]) -> Iterator[Problem]:
    while batch := list(islice(pool, BATCH)):
        kept = held_out.apart(batch)
        tally.update({"in the existing set": len(batch) - len(kept)} if len(kept) < len(batch) else {})
        yield from kept


def ask_for_tests(
    run: Run, config: PracticeConfig, candidates: list[Problem], report: dict[str, Any]
) -> dict[str, StoredReply]:
    """The accepted reply for each candidate that got one. Nothing that has been answered is asked again."""
    journal = Journal(run.record.store, f"replies/{fingerprint(config.model)}")
    replies = [records.load(StoredReply, record) for record in journal.records(sorted(journal.finished()))]

    async def ask_all(batches: list[list[Problem]], tries: Counter[str]) -> None:
        async def ask(batch: list[Problem]) -> None:
            keys = [problem.key for problem in batch]
            prompt, schema = practice.request_for(batch, config.min_tests + 2)
            reply = await endpoint.ask(prompt, schema, derive_seed(config.seed, keys[0], tries[keys[0]]))
            try:
                stored = StoredReply(keys, reply.id, reply.usage, practice.read_reply(reply.content, keys))
            except practice.RefusedReply as reason:
                why = {"length": "cut off; raise reply_tokens", "content_filter": "filtered"}.get(
                    reply.finish, str(reason)
                )
                stored = StoredReply(
                    keys, reply.id, reply.usage, {}, why, config.reply_tokens * (reply.finish == "length")
                )
            journal.add(secrets.token_hex(8), records.dump(stored))
            replies.append(stored)
            bar.advance()

        with progress("Asking for tests", len(batches)) as bar:
            await for_each(batches, ask, config.concurrency)

    endpoint = ChatEndpoint(config)
    while True:
        accepted = {key: reply for reply in replies for key in reply.tests}
        tries = Counter(key for reply in replies if not reply.cut_at for key in reply.problems)
        cut_off = [reply.problems for reply in replies if reply.cut_at >= config.reply_tokens]
        settled = {*accepted, *(keys[0] for keys in cut_off if len(keys) == 1)}
        if not (todo := [p for p in candidates if p.key not in settled and tries[p.key] < config.attempts]):
            break
        # A problem that a filter objects to, or that needs a long reply, must not take its neighbours with it.
        filtered = [reply.problems for reply in replies if reply.refused == "filtered"]
        alone = {key for keys in (*filtered, *cut_off) for key in keys}
        size, others = config.problems_per_request, [problem for problem in todo if problem.key not in alone]
        batches = [others[start : start + size] for start in range(0, len(others), size)]
        run.bench.wait(ask_all(batches + [[problem] for problem in todo if problem.key in alone], tries))
    report["replies"] = dict(Counter(reply.refused or "accepted" for reply in replies))
    used = (reply.usage.get("total_tokens") for reply in replies)
    report["tokens"] = sum(count for count in used if isinstance(count, int))
    report["answered"] = sum(problem.key in accepted for problem in candidates)
    return accepted


def verify(
    config: PracticeConfig, candidates: list[Problem], accepted: dict[str, StoredReply], report: dict[str, Any]
) -> list[Problem]:
    sandbox = Bubblewrap(config.sandbox)

    def check(problem: Problem) -> Problem | str:
        """The problem with its new tests, or why it is left out."""
        if not (reply := accepted.get(problem.key)):
            return "no accepted reply"
        tests = practice.valid_tests(reply.tests[problem.key], problem)
        if len(tests) < config.min_tests:
            return "too few valid tests"
        for which, suite in (("given", problem.tests), ("new", tests)):
            if run_tests(sandbox, problem.solution, problem.setup, suite) != "correct":
                return f"reference fails the {which} tests"
        mutants = list(practice.mutants(problem.solution, config.mutants, derive_seed(config.seed, problem.key)))
        caught = sum(
            run_tests(sandbox, mutant, problem.setup, tests, config.mutant_seconds) != "correct" for mutant in mutants
        )
        if len(mutants) >= TELLING_MUTANTS and not caught:
            return "the new tests catch no mutant"
        provenance = {
            "pool": config.pool.source,
            "id": problem.id,
            "tests_written_by": config.model,
            "response_id": reply.response_id,
        }
        provenance |= {"new_tests": str(len(tests)), "mutants": str(len(mutants)), "mutants_caught": str(caught)}
        return replace(problem, tests=(*problem.tests, *tests), origin=ORIGIN, provenance=provenance)

    with ThreadPoolExecutor(config.workers) as threads:
        results = list(threads.map(check, candidates))
    verified = [result for result in results if isinstance(result, Problem)]
    report |= {
        "rejected": dict(Counter(result for result in results if isinstance(result, str))),
        "verified": len(verified),
    }
    if len(verified) < config.count:
        raise FinalError(
            f"only {len(verified)} of the {config.count} wanted problems were verified ({report['rejected']}; "
            f"replies: {report.get('replies')}), "
            "so nothing was frozen. Raise oversample or lower --count; stored replies are used again"
        )
    kept = verified[: config.count]
    report |= {name: sum(int(problem.provenance[name]) for problem in kept) for name in ("mutants", "mutants_caught")}
    return kept


def freeze(run: Run, config: PracticeConfig, added: list[Problem], report: dict[str, Any]) -> None:
    base = RunRecord.existing(config.base)
    prepared = base.require(0, "prepare")
    with run.writer.draft(0, "prepare", settings=build_settings(config)) as draft:
        data = draft.output / "data"
        card = copy_frozen(base, data)
        came_from = {"frozen_set": prepared.summary["fingerprint"]}
        old = [
            replace(p, provenance=p.provenance or came_from)
            for p in (base.problems(TRAIN) if TRAIN in base.sets else ())
        ]
        train = in_seeded_order(old + added, config.seed)
        records.write_lines(data / f"{TRAIN}.jsonl", train)
        before = {name: checksum for name, checksum in card["checksums"].items() if name != TRAIN}
        card["sets"][TRAIN], card["kinds"][TRAIN] = len(train), dict(Counter(problem.kind for problem in train))
        card["practice"] = report | {"added": len(added), "held_out_checksums": before}
        summary = seal_card(card, data)
        if any(card["checksums"][name] != checksum for name, checksum in before.items()):
            raise FinalError("a held-out set changed while it was copied, so nothing was frozen")
        if "model" not in prepared.details:
            shutil.copytree(base.starting_model(), draft.output / "model")
        run.writer.commit(draft, summary | {"practice": card["practice"]}, prepared.details | {"sources": {}})
