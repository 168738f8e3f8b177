"""The `mcts-dpo` command. Results go to standard output; progress and logs go to standard error."""

import io
import itertools
import os
import re
import signal
import sys
import threading
from importlib.metadata import version
from pathlib import Path

from cyclopts import App, CycloptsError, Group, Parameter

from infra.machine.home import set_default_environment
from mcts_core.errors import MctsDpoError, UserError

# By group: each command's function, which is imported only when it is used, and what it does.
COMMANDS = {
    "choose": {
        "recipes": ("recipes:recipes", "List the shipped recipes."),
        "config": ("recipes:config", "Print the settings that a recipe reads. A * marks those that are no default."),
        "preview": ("preview:preview", "Sample a few problems, and say whether there is enough to learn from."),
    },
    "learn": {
        "run": ("learn:run", "Run a recipe round by round. The same command resumes; more rounds extend."),
        "search": ("learn:search", "Run one round's search, and whatever it needs first."),
        "pairs": ("learn:pairs", "Run one round up to its pairs."),
        "train": ("learn:train", "Run one round up to its training. It also trains on given data."),
    },
    "experiment": {
        "fork": ("experiment:fork", "Go on from a round with other settings, and reuse what they do not change."),
        "sweep": ("experiment:sweep", "Run a grid of settings and seeds, given as key=a,b. It resumes."),
    },
    "measure": {
        "status": ("measure:status", "Show a run's rounds."),
        "eval": ("measure:evaluate", "Evaluate a round or any model, or a judge."),
        "compare": ("measure:compare", "Test whether B differs from A on the same problems."),
        "report": ("measure:report", "Write a run's report as one HTML file."),
        "solve": ("solve:solve", "Search one question, and draw the tree."),
        "answers": ("answers:answers", "List a run's answers, by round, source, verdict, reward and text."),
        "export": ("models:export", "Take a run's pairs, model or adapter out."),
        "serve": ("serve:serve", "Answer OpenAI's chat completions with a run's champion, until Ctrl-C."),
        "champion": ("models:champion", "Show the round that is deployed, or go back to an earlier one."),
    },
    "data": {
        "data": ("data:app", "Show what a source holds, or build a verified practice set."),
        "grade": ("data:grade", "Print each row again, with `correct` and `verdict` set."),
    },
    "operate": {
        "up": ("operate:up", "Start Prefect, MLflow, pools and workers on loopback, until Ctrl-C."),
        "deploy": ("operate:deploy", "Register the deployments with Prefect, and a schedule. Safe to repeat."),
        "schedules": ("operate:schedules", "List the runs' schedules, or remove one."),
        "doctor": ("operate:doctor", "Check a config against the real services, devices and disk."),
    },
    "repair": {
        "verify": ("upkeep:verify", "Check every file of a run."),
        "redo": ("upkeep:redo", "Drop damaged or named stages, so that the run's usual command makes them again."),
        "clean": ("upkeep:clean", "Free what nothing in a run refers to."),
    },
}
EPILOGUE = """Start with:  mcts-dpo run self-taught --out runs/first
Settings are changed as key=value, as in rounds=5. Every command takes --help."""
_OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=")
_SWITCHES: tuple[str, ...] = (
    "--json",
    "--yes",
    "--follow",
    "--trust",
    "--overwrite",
    "--steps",
    "--trained",
    "--previous",
    "--auto",
)
_SWITCHES += ("--try",)
_SLOW_TO_START = ("run", "search", "pairs", "train", "fork", "sweep", "preview", "eval")
SILENCE_SECONDS = 1


def _app() -> App:
    app = App(
        "mcts-dpo",
        "Make a language model reason better: search over reasoning steps, train on what is found, repeat.",
        version=lambda: f"mcts-dpo {version('mcts-dpo')}",
        default_parameter=Parameter(negative=(), show_default=False),
        help_format="plaintext",
        help_epilogue=EPILOGUE,
    )
    for place, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=place)
        for order, (name, (function, text)) in enumerate(commands.items()):
            app.command(f"{__name__}.{function}", name=name, help=text, group=group, sort_key=order)
    return app


def _take_settings(argv: list[str]) -> tuple[list[str], list[str]]:
    """`key=value` may stand anywhere. A flag's value, a file's name and the question of `solve` are none."""
    words: list[str] = []
    settings: list[str] = []
    wants_question = argv[:1] == ["solve"]
    candidates = [
        place
        for place, (before, word) in enumerate(itertools.pairwise(argv), 1)
        if not word.startswith("--") and not (before.startswith("--") and "=" not in before and before not in _SWITCHES)
    ]
    settled = [place for place in candidates if _OVERRIDE.match(argv[place]) and not Path(argv[place][:255]).exists()]
    if wants_question and settled == candidates:
        settled = [place for place in settled if place != _question_among(argv, settled)]
    for place, word in enumerate(argv):
        (settings if place in settled else words).append(word)
    return words, settings


def _question_among(argv: list[str], places: list[int]) -> int | None:
    from mcts_core.config import Config

    return next(
        (p for p in places if re.split("[.=]", argv[p])[0] not in Config.model_fields), min(places, default=None)
    )


def _dispatch(argv: list[str]) -> int:
    words, settings = _take_settings(argv)
    try:
        command, bound, unparsed = _app().parse_args(words, print_error=False, exit_on_error=False, verbose=False)
    except CycloptsError as error:
        raise UserError(" ".join(str(error).split())) from None
    if not getattr(command, "__module__", "").startswith(__name__):  # help, or the version
        command(*bound.args, **bound.kwargs)
        sys.exit(0 if {"--help", "-h", "--version"} & {*words} else 2)
    if settings and "settings" not in unparsed:
        raise UserError(f"`{words[0]}` takes no settings, but was given {settings[0].partition('=')[0]}")
    from infra.machine.progress import log_to_console
    from mcts_core.plugins.loading import blaming

    log_to_console()
    with blaming():
        return int(command(*bound.args, **bound.kwargs, **dict.fromkeys(unparsed, settings)) or 0)


def _announce_start(words: list[str]) -> None:
    """Have a command that is slow to start say so in a moment. One that is refused at once says only why."""
    if words and words[0] in _SLOW_TO_START and not {"--help", "-h"} & {*words}:
        text = f"Starting mcts-dpo {words[0]}: checking the settings and loading the libraries"
        timer = threading.Timer(SILENCE_SECONDS, print, [text], {"file": sys.stderr, "flush": True})
        timer.daemon = True
        timer.start()


def main(argv: list[str] | None = None) -> int:
    set_default_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):  # JSON Lines are UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if argv is None:
        _announce_start(sys.argv[1:])
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except MctsDpoError as error:
        from infra.processes.children import redact

        print(f"mcts-dpo: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("mcts-dpo: interrupted. The same command goes on from here", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.filename is None:
            raise
        print(f"mcts-dpo: {error.filename}: {error.strerror}", file=sys.stderr)
        return 2
