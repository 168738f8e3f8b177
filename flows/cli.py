"""The `mcts-dpo` command. Results go to standard output; progress and logs go to standard error."""

import argparse
import importlib
import io
import os
import re
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from infra.home import set_default_environment
from mcts_core.errors import MctsDpoError, UserError

OVERVIEW = """\
Make a language model reason better: search over reasoning steps, train on the preferences, repeat.

learn
  run       run a recipe round by round; also resumes and extends a run
  search    run one round's search, and whatever it needs first
  pairs     likewise, up to its pairs
  train     likewise, up to its training; also trains on given data

measure
  status    show a run's rounds
  eval      evaluate a round or any model, or a judge
  compare   test whether two runs or rounds differ
  report    write a run's report as one HTML file
  solve     search one question, and draw the tree
  export    take a run's pairs or model out

data
  data      show what a source holds, or build a verified practice set
  grade     grade responses against their answers

operate
  up        start Prefect, MLflow and workers on this machine
  deploy    register the deployments, and a schedule
  doctor    check a config against services, devices and disk

Start with:  mcts-dpo run demo --out runs/demo
Settings are changed as key=value, as in rounds=5. `mcts-dpo COMMAND --help` says more."""
RUN = "a run: its folder or s3://BUCKET/PREFIX"
_OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mcts-dpo", "mcts-dpo COMMAND ...", OVERVIEW, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"mcts-dpo {version('mcts-dpo')}")
    commands = parser.add_subparsers(prog="mcts-dpo", dest="command", metavar="COMMAND", help=argparse.SUPPRESS)
    recipes = ", ".join(sorted(file.stem for file in Path(__file__).with_name("recipes").glob("*.yaml")))

    def command(name: str, handler: str, description: str, settings: str = "", under: Any = commands) -> Any:
        epilog = settings and f"Any further key=value argument changes a setting, as in {settings}."
        added = under.add_parser(name, description=description, epilog=epilog, help=description, allow_abbrev=False)
        added.set_defaults(handler=handler, takes_settings=bool(settings))
        return added.add_argument

    def with_recipe(add: Any) -> None:
        add("recipe", nargs="?", help=f"a YAML file, or one of: {recipes}. By default, what the run last ran with")
        add("--out", required=True, help="where the run lives: a folder or s3://BUCKET/PREFIX")

    with_recipe(command("run", "learn:run", "Run a recipe. The same command resumes; more rounds extend.", "rounds=5"))
    for stage, example in (
        ("search", "search.depth=3"),
        ("pairs", "pairs.forks=all"),
        ("train", "train.data=pairs.jsonl"),
    ):
        with_recipe(add := command(stage, "learn:stage", f"Run one round up to its {stage} stage.", example))
        add("--round", type=int, help="by default, the first that lacks this stage")

    add = command("status", "measure:status", "Show a run's rounds.")
    add("run", help=RUN)
    add("--json", action="store_true", help="print every figure as JSON")

    add = command(
        "eval",
        "measure:evaluate",
        "Evaluate a round or any model. It resumes, and stores predictions.",
        "eval.samples=16",
    )
    add("target", help="a run (its best round), RUN@ROUND, a model folder or a hub name")
    add(
        "--set",
        action="append",
        default=[],
        help="a frozen set's name or a data source; repeat for several. By default, the run's test sets",
    )
    add(
        "--mode",
        action="append",
        choices=["greedy", "sample", "best_of_n", "search"],
        help="repeat for several; `sample` gives majority vote and pass@k",
    )
    add("--judge", metavar="FILE", help="instead, measure eval.judge's AUC on rows of question, response and correct")
    add("--out", help="for a model: where to store predictions. By default, under $MCTS_DPO_HOME")
    add("--json", action="store_true", help="print every figure as JSON")

    add = command("compare", "measure:compare", "Test whether B differs from A on the same problems.")
    add("a", help="a run (its best round) or RUN@ROUND")
    add("b", help="likewise")
    add("--set", help="by default, the first test set that both were evaluated on, else validation")
    add("--json", action="store_true", help="print every figure as JSON")

    add = command("report", "measure:report", "Write a run's report as one self-contained HTML file.")
    add("run", help=RUN)
    add("--out", default="report.html", help="the file to write (default: %(default)s)")

    add = command("solve", "solve:solve", "Search one question, and draw the tree.", "search.depth=3")
    add("question")
    add("--model", required=True, help="a run (its best round), RUN@ROUND, a model folder or a hub name")

    add = command("export", "measure:export", "Take a run's pairs or model out.", "pairs.forks=all")
    add("run", help=f"{RUN}. RUN@ROUND picks one round")
    add("--pairs", metavar="FILE", help="write prompt, chosen and rejected as JSON Lines, as TRL reads them")
    add("--model", metavar="DIR", help="write the best model as a folder that from_pretrained loads")

    data = commands.add_parser("data", description="Look at problems, or build new ones.")
    actions = data.add_subparsers(prog="mcts-dpo data", dest="action", metavar="ACTION", required=True)
    add = command(
        "show",
        "data:show",
        "Print a source's problems as they are understood, as JSON Lines.",
        "columns.question=Frage",
        actions,
    )
    add("source", help="a name such as gsm8k, a file, s3://..., or hf:OWNER/SET")
    add("--limit", type=int, help="print only this many")
    add = command(
        "build", "data:build", "Add verified practice problems to a frozen set.", "requests_per_minute=100", actions
    )
    add("pool", help="a source of code problems with reference solutions")
    add("--base", required=True, help="the frozen set to add to: a run, or an earlier build")
    add("--out", required=True, help="where the new set goes; use it as data.frozen")
    add("--endpoint", required=True, help="an OpenAI-compatible API, as http://HOST/v1. Its key is $OPENAI_API_KEY")
    add("--model", required=True, help="the model that writes the tests")
    add("--count", type=int, required=True, help="how many problems to add")

    add = command(
        "grade", "data:grade", "Print each row again, with `correct` and `verdict` set.", "grading.seconds=10"
    )
    add("file", help="rows of kind (math, choice, code, program), response, answer, and choices or tests")

    add = command("up", "operate:up", "Start Prefect, MLflow, pools and workers on loopback, until Ctrl-C.")
    add("--pool", action="append", help="a work pool to serve; repeat for several (default: cpu and gpu)")
    add("--prefect-port", type=int, default=4200, help="(default: %(default)s)")
    add("--mlflow-port", type=int, default=5000, help="(default: %(default)s)")

    add = command(
        "deploy", "operate:deploy", "Register the deployments with Prefect. Safe to repeat.", "flow.patience=3"
    )
    add("recipe", nargs="?", help="the deployments' default recipe; the pools that it names get the stages")
    add(
        "--pool", action="append", help="work pools for the stages; the first also runs the parent flows (default: cpu)"
    )
    add("--out", help="the run that a schedule advances")
    add("--cron", help="advance it by one round on this schedule, as in '0 2 * * *' (UTC)")
    add("--interval", type=float, metavar="SECONDS", help="or at this interval")

    with_recipe(
        command(
            "doctor", "operate:doctor", "Check a config against the real services, devices and disk.", "trainer.zero=3"
        )
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """`key=value` may stand anywhere, so settings are taken out before argparse sees the rest."""
    parser = _parser()
    words: list[str] = []
    overrides: list[str] = []
    for before, word in zip(["", *argv], argv, strict=False):
        is_value = before.startswith("--") and "=" not in before and before != "--json"
        is_question = words[:1] == ["solve"] and before == "solve"
        (
            overrides if _OVERRIDE.match(word) and not (is_value or is_question or Path(word[:255]).exists()) else words
        ).append(word)
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help()
        parser.exit(2)
    if overrides and not arguments.takes_settings:
        raise UserError(f"`{arguments.command}` takes no settings, but was given {overrides[0].partition('=')[0]}")
    arguments.overrides = overrides
    return arguments


def main(argv: list[str] | None = None) -> int:
    set_default_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):  # JSON Lines are UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        from infra.progress import log_to_console

        log_to_console()
        module, _, function = arguments.handler.partition(":")
        return getattr(importlib.import_module(f"flows.commands.{module}"), function)(arguments) or 0
    except MctsDpoError as error:
        from infra.processes import redact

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
