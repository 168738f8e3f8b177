"""Every `mcts-dpo` command line in the docs runs. A page's lines run in order, on a tiny model and few problems."""

import json
import re
import shlex
import shutil
from string import Template

import pytest

from tests.support.needs import ROOT, require
from tests.support.writer import adder, writer_server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = {"mcts-dpo up": "test_deployments.py"}
SMALL = ["rounds=1", "search.problems=4", "search.iterations=1", "search.first_step_factor=1", "eval.samples=2"]
SMALL += ["tracking.enabled=false", "prompt.response_tokens=24"]
FEW = ["data.validation_size=4", "data.test_size=4", "warm_start.problems=0"]


def command_lines(page):
    """Lines of code blocks, and inline code that is a whole command. A line that sets a variable is kept too."""
    text = re.sub(r"\\\n\s*", "", page.read_text())
    found = re.findall(r"^(?: {4})?(mcts-dpo .*|\w+=\S.*)$|(?<!# )`(mcts-dpo [^`]+)`", text, re.MULTILINE)
    lines = [block or " ".join(inline.split()) for block, inline in found]
    return [line for line in lines if line.startswith("mcts-dpo") or len(shlex.split(line)) == 1]


def shrink(words, stand_ins):
    """Only names of things that a user would have, and sizes, are changed. Commands, flags and keys are the page's."""
    words = [stand_ins.get(word, word) for word in words]
    if words[0] in ("run", "search", "train") and "smoke" not in words:
        given = {word.partition("=")[0] for word in words}
        model = [] if "model" in given else [f"model={stand_ins['MODEL']}"]
        data = (
            []
            if given & {"data.train", "data.frozen", "train.data"}
            else ["data.train={source: small-sums, count: 40}"]
        )
        return [*words, *model, *data, *FEW, *SMALL, *["train.epochs=1"] * ("train.epochs" in given)]
    if words[0] == "run":
        return [*words, *FEW, *SMALL]
    return [*words, "eval.samples=2"] if words[0] == "eval" else words


@pytest.fixture
def workspace(tmp_path, monkeypatch, smoke):
    """The files and runs that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    sums = [(f"{n}+{n % 3 + 1}-1", n + n % 3) for n in range(10, 50)]
    rows = {
        "responses.jsonl": [{"kind": "math", "response": "So 7.", "answer": 7}],
        "labelled.jsonl": [{"question": "1+1+1", "response": f"####{n}", "correct": n == 3} for n in range(5)],
        "pairs.jsonl": [
            {"prompt": question, "chosen": f"####{answer}", "rejected": "####0"} for question, answer in sums
        ],
        "alpaca.json": [{"instruction": question, "input": "", "output": str(answer)} for question, answer in sums],
        "pool.jsonl": [adder(n) for n in range(1, 5)],
    }
    for name, content in rows.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, content)))
    (tmp_path / "mine.csv").write_text("question,answer\n" + "".join(f"{q},{a}\n" for q, a in sums))
    for name in ("my.yaml", "mine.yaml"):
        (tmp_path / name).write_text("base: smoke\n")
    return tmp_path


def test_the_pages_hold_the_lines_that_are_expected():
    lines = [line for page in PAGES for line in command_lines(page)]
    mentions = sum(len(re.findall(r"mcts-dpo [a-z-]", page.read_text())) for page in PAGES)
    assert sum(line.startswith("mcts-dpo") for line in lines) == mentions - 1 > 30  # one is a heading
    assert any("--cron" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)], ids=lambda page: page.name)
def test_every_command_line_runs(page, workspace, smoke, flow, request):
    text, variables = page.read_text(), {}
    stand_ins = {"MODEL": str(smoke.model(0)), "RUN": "runs/a", "SOURCE": "mine.csv", "FILE": "exported.jsonl"}
    stand_ins |= {"model=MODEL": f"model={smoke.model(0)}", "Qwen/Qwen3-0.6B": str(smoke.model(0))}
    stand_ins |= {"gsm8k": "mine.csv", "500": "2", "runs/a@3": "runs/a@2", "search.problems=12000": "seed=1"}
    made_here = re.findall(r"mcts-dpo run .*--out (\S+)", text)
    for name in {"runs/mine", "runs/a", "runs/b", *re.findall(r"run=(runs/\S+)", text)} - {*made_here}:
        shutil.copytree(smoke.address, workspace / name)
    if "s3://" in "".join(command_lines(page)):
        request.getfixturevalue("s3")
    with writer_server() as writer:
        stand_ins["http://127.0.0.1:30000/v1"] = writer.url
        for line in command_lines(page):
            words = shlex.split(Template(line).safe_substitute(variables), comments=True)
            if words[0] != "mcts-dpo":
                name, _, variables[name] = words[0].partition("=")
            elif "--help" in words:
                with pytest.raises(SystemExit, match="0"):
                    flow(*words[1:])
            elif " ".join(words) not in RUN_ELSEWHERE:
                require(words[1:3] != ["data", "build"] or shutil.which("bwrap"), "bubblewrap")
                assert flow(*shrink(words[1:], stand_ins)).out, line
