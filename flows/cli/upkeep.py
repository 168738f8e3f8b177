"""`verify`, `redo` and `clean`."""

from typing import Annotated

from cyclopts import Parameter

from flows.cli.arguments import RunAddress
from infra.runs.record import split_round
from infra.runs.upkeep import Survey
from mcts_core.errors import UserError

Yes = Annotated[bool, Parameter(help="Delete. Without it, only list what would go.")]


def verify(address: RunAddress, /) -> int:
    survey = Survey(address)
    found = list(survey.verify())
    for damage in found:
        print(f"{damage.key} {damage.cause}")
    if not found:
        print(f"All {sum(len(survey.stored_files(m)) + 1 for m in survey.manifests.values())} files are whole")
        return 0
    first = min((damage.round for damage in found if damage.round is not None), default=None)
    target = address if first is None else f"{address}@{first}"
    print(f"To mend it: mcts-dpo redo {target} --yes, and then the run's usual command")
    return 1


def _list(survey: Survey, folders: list[str], yes: bool) -> None:
    for folder in folders:
        keys = survey.files_in(folder)
        sizes = [file.stat().st_size for key in keys if (file := survey.store.local(key))]
        print(f"{folder}/  {len(keys)} files" + (f", {sum(sizes) / 1e6:,.1f} MB" if sizes else ""))
    if folders and not yes:
        raise UserError("nothing was deleted; add --yes to delete these")


def redo(
    target: Annotated[str, Parameter(help="RUN@ROUND, or a run for its first damaged round.")], /, *, yes: Yes = False
) -> None:
    address, number = split_round(target)
    with (survey := Survey(address)).alone():
        if number is None:
            if not (found := list(survey.verify())):
                raise UserError(f"{address} is whole; to drop rounds all the same, name the first, as in {address}@2")
            number = min((damage.round for damage in found if damage.round is not None), default=None)
        elif not survey.header:
            number = 0
        _list(survey, survey.to_redo(number), yes)
        survey.redo(number)
    print("The run's usual command now makes what it lacks")


def clean(address: RunAddress, /, *, yes: Yes = False) -> None:
    with (survey := Survey(address)).alone():
        _list(survey, folders := survey.unreferenced(), yes)
        for folder in folders:
            survey.store.delete(folder)
    print(f"Removed {len(folders)} folders" if folders else "There is nothing to free")
