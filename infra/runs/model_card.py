"""What goes with an exported model: the base model's licence, and a card that says how it was made."""

import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from infra import models
from infra.data.sources import source_name
from infra.runs.record import RunRecord
from infra.runs.views.history import notes_by_round
from mcts_core.evaluation.summary import describe_score, scores_in

CARD = "README.md"
_INHERITED = ("license", "license_name", "license_link", "language")


def base_name(record: RunRecord) -> str | None:
    """The hub name of the model that the run was given, if it came from there."""
    details = record.require(0, "prepare").details
    return details["model"] if "revision" in details else None


def write_card_and_licence(record: RunRecord, number: int, folder: Path, is_adapter: bool) -> None:
    """Copy the base model's licence files into the folder, and write the round's model card there."""
    base, name = record.starting_model(), base_name(record)
    models.fetch_papers(name, base)
    licences = models.licence_files(base)
    for file in licences:
        shutil.copyfile(file, folder / file.name)
    inherited = {key: value for key, value in _metadata(base / CARD).items() if key in _INHERITED}
    metadata = inherited | {"library_name": "peft" if is_adapter else "transformers", "tags": ["mcts-dpo"]}
    metadata |= {"base_model": name} if name else {}
    terms = [inherited.get("license_name") or inherited.get("license"), *(file.name for file in licences)]
    licence = f"The base model's terms apply: {', '.join(filter(None, terms))}."
    if not any(terms):
        licence = "No licence came with the base model. Find out its terms before you pass this one on."
    sections = [f"# {record.name}, round {number}", *_description(record, number), "## Licence", licence]
    (folder / CARD).write_text(f"---\n{yaml.safe_dump(metadata)}---\n\n" + "\n\n".join(sections) + "\n", "utf-8")


def _metadata(card: Path) -> dict[str, Any]:
    """The YAML block that a model card begins with, or nothing."""
    block = card.is_file() and re.match(r"---\n(.*?)\n---", card.read_text("utf-8", "replace"), re.DOTALL)
    try:
        found = yaml.safe_load(block[1]) if block else {}
    except yaml.YAMLError:
        return {}
    return found if isinstance(found, dict) else {}


def _description(record: RunRecord, number: int) -> list[str]:
    """The card's paragraphs. They name sources and models without their paths, since a card gets published."""
    config, settings = record.config, record.trained_by(number).settings
    data = ", ".join(map(source_name, [*config.data.train, *config.train.data])) or "a frozen set"
    method = f"the objective `{Path(settings.get('train.objective', 'sft')).name}`" if number else "no rounds"
    origin = f"{base_name(record) or Path(config.model).name}, trained by mcts-dpo with {method}, on {data}."
    changed = [str(each) for each in notes_by_round(record) if each <= number]
    if changed:
        origin += f" Its settings or its problems changed in round {', '.join(changed)}."
    prompt = config.prompt.model_dump(mode="json", exclude_defaults=True)
    asked = f"```yaml\n{yaml.safe_dump(prompt)}```" if prompt else "The base model's chat template."
    scores = [
        {
            name: describe_score(summary)
            for key, manifest in record.evaluations(each).items()
            for name, summary in scores_in(key, manifest.summary).items()
        }
        for each in (0, number)
    ]
    rows = [f"| {name} | {scores[0].get(name, '')} | {score} |" for name, score in scores[1].items()]
    table = "\n".join([f"| Set | Round 0 | Round {number} |", "|---|---|---|", *rows])
    note = "Brackets hold 95% intervals. Validation helps to choose a round, so it flatters the chosen one."
    results = [table, note] if rows else ["This round was not evaluated."]
    return [origin, "## Prompt", asked, "## Scores", *results]
