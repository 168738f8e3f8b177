"""TextWorld's generated games, and an agent that plays them. It needs the extra `textworld`.

A game tells its quest in free words, and takes short commands such as `open the chest`.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from mcts_core.errors import UserError
from mcts_core.problems.generators import SourceRequest

try:
    import textworld
    from openai import OpenAI
except ImportError:
    raise UserError("TextWorld is an extra; in the project's folder: pip install '.[textworld]'") from None

GAMES = Path.home() / ".cache/mcts-dpo/textworld"  # a game takes seconds to make, so each is made once
FIRST_GAME = {"train": 0, "validation": 10**6, "test": 2 * 10**6}
SPARE_COMMANDS = 2  # beyond the quest's own
RULES = "You play a text game. Reply with one command."
# One command that acts in the game. Others, such as `save`, would reach this machine's files.
_VERBS = "go|take|drop|put|insert|open|close|lock|unlock|eat|look|examine|inventory"
_COMMAND = re.compile(rf"(?:{_VERBS})(?: (?!then\b)[a-z0-9'-]{{1,20}}){{0,9}}", re.IGNORECASE | re.ASCII)


def games(
    request: SourceRequest, rooms: int = 2, objects: int = 3, steps: int = 4, walkthroughs: int = 8
) -> Iterator[dict[str, Any]]:
    """A row for each game. The first so many have their walkthrough as `replies`, for a warm start."""
    for place in range(request.count or 100):
        row = {"game": FIRST_GAME[request.split] + place, "rooms": rooms, "objects": objects, "steps": steps}
        if request.split == "train" and place < walkthroughs:
            made = json.loads(game_file(row).with_suffix(".json").read_text())
            row["replies"] = made["metadata"]["walkthrough"]
        yield row


def game_file(row: Mapping[str, Any]) -> Path:
    """The compiled game of a row, which is made if this machine lacks it."""
    options = textworld.GameOptions()
    options.seeds, options.nb_rooms, options.nb_objects = int(row["game"]), int(row["rooms"]), int(row["objects"])
    options.quest_length = int(row["steps"])
    sizes = f"{options.nb_rooms}-{options.nb_objects}-{int(row['steps'])}"
    file = GAMES / textworld.__version__ / f"{sizes}-{int(row['game'])}.z8"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
                options.path = f"{scratch}/{file.name}"
                made = Path(textworld.make(options)[0])
                made.with_suffix(".json").rename(file.with_suffix(".json"))
                made.rename(file)  # last, so that a kill leaves no half of a game
    return file


def play(row: Mapping[str, Any], base_url: str) -> bool:
    """Play one game, and return whether it was won."""
    client = OpenAI(base_url=base_url, api_key="none")
    game = textworld.start(str(game_file(row)), textworld.EnvInfos(objective=True, description=True, won=True))
    state = game.reset()
    messages: list[Any] = [{"role": "system", "content": RULES}]
    shown = f"{state.objective}\n{_plain(state.description)}"
    for _ in range(int(row["steps"]) + SPARE_COMMANDS):
        messages.append({"role": "user", "content": shown})
        command = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
        messages.append({"role": "assistant", "content": command})
        if not _COMMAND.fullmatch(command.strip()):
            shown = "That is no command."
            continue
        state, _, is_over = game.step(command.strip())
        if is_over:
            break
        shown = _plain(state.feedback)
    return bool(state.won)


def _plain(text: str) -> str:
    """The game's text on one line, without its prompt and status line."""
    return " ".join(text.partition("\n>")[0].split())
