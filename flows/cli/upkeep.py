"""`verify`, `redo` and `clean`."""

from typing import Annotated

from cyclopts import Parameter

from flows.cli.arguments import RunAddress
from infra.runs.manifest import STAGES, stage_name
from infra.runs.record import split_round
from infra.runs.writing.upkeep import FIRST_STAGE, Survey
from mcts_core.errors import UserError

Yes = Annotated[bool, Parameter(help="Delete. Without it, only list what would go.")]
REDOABLE = [*list(STAGES)[1:], "evaluate"]
_STAGE_HELP = (
    f"One of {', '.join(REDOABLE)}. Keep the round's stages before it. With evaluate, drop that round's evaluations "
    "and nothing else."
)


def verify(address: RunAddress, /) -> int:
    survey = Survey(address)
    try:
        survey.require_whole()
    except UserError as unfinished:
        print(unfinished)
        return 1
    found = list(survey.verify())
    for damage in found:
        print(f"{damage.key} {damage.cause}")
    if not found:
        print(f"All {sum(len(survey.stored_files(m)) + 1 for m in survey.manifests.values())} files are whole")
        return 0
    print(f"To mend it: mcts-dpo redo {address} --yes, and then the run's usual command")
    return 1


def _list(survey: Survey, places: list[str], yes: bool) -> None:
    for place in places:
        keys = survey.files_in(place)
        sizes = [file.stat().st_size for key in keys if (file := survey.store.local(key))]
        size = f", {sum(sizes) / 1e6:,.1f} MB" if sizes else ""
        print(place if keys == [place] else f"{place}/  {len(keys)} files{size}")
    if places and not yes:
        raise UserError("nothing was deleted; add --yes to delete these")


def _damaged(survey: Survey) -> list[str]:
    if not (found := list(survey.verify())):
        raise UserError(f"{survey.address} is whole; to drop rounds all the same, name the first, as in RUN@2")
    return [damage.stage for damage in found if damage.stage]


def _named(survey: Survey, number: int, stage: str | None) -> list[str]:
    if not survey.header:
        return [FIRST_STAGE]
    if stage == "evaluate":
        return [name for name in survey.stages() if name.startswith(stage_name(number, "eval-"))]
    return [stage_name(number, stage or "prepare")]


def redo(
    target: Annotated[str, Parameter(help="RUN@ROUND, or a run for whatever of it is damaged.")],
    /,
    *,
    stage: Annotated[str | None, Parameter(help=_STAGE_HELP)] = None,
    yes: Yes = False,
) -> None:
    address, number = split_round(target)
    if stage not in (None, *REDOABLE):
        raise UserError(f"--stage takes {', '.join(REDOABLE)}, and not {stage}")
    if stage and number is None:
        raise UserError(f"--stage needs a round, as in {address}@2")
    survey = Survey(address)
    with survey.alone():
        stages = survey.to_redo(_damaged(survey) if number is None else _named(survey, number, stage))
        _list(survey, survey.places_of(stages), yes)
        survey.redo(stages)
    print("The run's usual command now makes what it lacks")


def clean(address: RunAddress, /, *, yes: Yes = False) -> None:
    survey = Survey(address)
    with survey.alone():
        folders = survey.unreferenced()
        _list(survey, folders, yes)
        survey.delete(folders)
    print(f"Removed {len(folders)} folders" if folders else "There is nothing to free")
