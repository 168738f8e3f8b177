"""`answers`: finding what the model wrote."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Annotated, get_args

from cyclopts import Parameter

from flows.cli.arguments import RunAddress
from infra.machine.progress import excerpt, printable
from infra.runs.record import RunRecord, split_round
from infra.runs.views.answers import SEARCH, Answer, evaluated_answers, searched_answers
from mcts_core.errors import UserError
from mcts_core.grading.verdict import Verdict

SHOWN = 20  # answers for people, unless they ask for more


def answers(
    address: RunAddress,
    /,
    *,
    rounds: Annotated[Sequence[int], Parameter(name="--round")] = (),
    on: Annotated[str, Parameter(name="--set")] = SEARCH,
    source: str | None = None,
    verdict: str | None = None,
    min_reward: Annotated[float | None, Parameter(allow_leading_hyphen=True)] = None,
    max_reward: Annotated[float | None, Parameter(allow_leading_hyphen=True)] = None,
    text: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    trained: bool = False,
    limit: int | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """
    Args:
        rounds: Only this round; repeat for several. RUN@ROUND does the same.
        on: The answers on a set, such as validation. By default, those of the search.
        source: Only those to the problems of this source.
        verdict: Only those with this verdict, such as correct, wrong, unscored or cut_off.
        min_reward: Only those with at least this reward.
        max_reward: Only those with at most this reward.
        text: Only those whose question or answer holds this text, in any letter case.
        trained: Only those that were trained on.
        limit: The most to list. By default 20, and with --json all.
        as_json: Print one JSON object an answer.
    """
    if verdict not in (None, *get_args(Verdict)):
        raise UserError(f"--verdict takes {', '.join(get_args(Verdict))}, and not {verdict}")
    if limit is not None and limit < 0:
        raise UserError("--limit cannot be negative")
    place, number = split_round(address)
    record, sources = RunRecord.existing(place), set[str]()

    def matches(answer: Answer) -> bool:
        sources.add(answer.source)
        reward = float(answer.verdict == "correct") if answer.reward is None else answer.reward
        return (
            source in (None, answer.source)
            and (verdict in (None, answer.verdict) or (verdict == "cut_off" and answer.cut_off))
            and (min_reward is None or reward >= min_reward)
            and (max_reward is None or reward <= max_reward)
            and (text is None or any(text.casefold() in each.casefold() for each in (answer.question, answer.text)))
            and (not trained or answer.trained is not None)
        )

    found = filter(matches, _all_answers(record, [*rounds, *([] if number is None else [number])], on))
    shown = 0
    for answer in islice(found, SHOWN if limit is None and not as_json else limit):
        print(json.dumps(asdict(answer), ensure_ascii=False) if as_json else _for_people(answer))
        shown += 1
    more = 0 if as_json else sum(1 for _ in found)
    if source and not (shown or more or source in sources or limit == 0):
        raise UserError(f"no answer is from a source called {source}; they are from {sorted(sources - {''})}")
    if not as_json:
        print(f"{shown} of {shown + more} matching answers" + ("; --limit shows more" if more else ""))


def _all_answers(record: RunRecord, wanted: list[int], on: str) -> Iterator[Answer]:
    """The answers of the wanted rounds, or of all, from their searches or on the set `on`."""
    if on == SEARCH:
        stages = {m.round: m.stage for m in record.manifests.values() if m.stage == "search"}
    else:
        stages = {n: found[on].stage for n in record.rounds if on in (found := record.evaluations(n))}
    missing = sorted(set(wanted) - stages.keys())
    if missing or not stages:
        where = f"in round {missing[0]}; rounds {list(stages)} have some" if missing else "yet"
        raise UserError(f"{record.address} has no answers of {on} {where}")
    for number in sorted(set(wanted) or stages):
        if on == SEARCH:
            yield from searched_answers(record, number)
        else:
            yield from evaluated_answers(record, number, on, stages[number])


def _for_people(answer: Answer) -> str:
    parts = ", ".join(f"{name} {part:.3g}" for name, part in answer.parts.items())
    facts = [
        f"Round {answer.round}",
        answer.source,
        answer.verdict != "scored" and answer.verdict,
        answer.reward is not None and f"reward {answer.reward:.3g}" + (parts and f" ({parts})"),
        answer.set == SEARCH and answer.first and "first answer",
        answer.trained,
    ]
    text = "\n".join(f"  > {line}" for line in printable(answer.text).split("\n"))
    return f"{printable(' | '.join(str(fact) for fact in facts if fact))}\n  {excerpt(answer.question)}\n{text}\n"
