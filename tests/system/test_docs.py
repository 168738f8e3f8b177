"""Every `mcts-dpo` command line in the docs runs. A page's lines run in order, on a tiny model and few problems."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from mcts_core import Problem
from tests.support.needs import ROOT, require
from tests.support.writer import adder, writer_server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = {"mcts-dpo up": "test_deployments.py", "mcts-dpo serve runs/agent --port 8000": "test_endpoint.py"}
RUN_ELSEWHERE["mcts-dpo run textworld --out runs/textworld seed=0"] = "test_agent_examples.py"
RUN_ELSEWHERE["mcts-dpo doctor --try my.yaml"] = "test_doctor.py"
SMALL = ["rounds=1", "search.problems=4", "search.iterations=1", "search.first_step_factor=1", "eval.samples=2"]
SMALL += ["tracking.enabled=false", "prompt.response_tokens=24", "prompt.examples=[]", "train.epochs=1"]
FEW = ["data.validation_size=4", "data.test_size=4", "warm_start.problems=0"]


def without_scripts(page):
    """test_deployments.py runs the one shell script."""
    return re.sub(r"(?s)```sh\n.*?```", "", page.read_text())


def command_lines(page):
    """Lines of code blocks, and inline code that is a whole command."""
    text = re.sub(r"\\\n\s*", "", without_scripts(page))
    found = re.findall(r"^(?: {4})?(mcts-dpo .*)$|(?<!# )`(mcts-dpo [^`]+)`", text, re.MULTILINE)
    return [block or " ".join(inline.split()) for block, inline in found]


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


def shrink(words, stand_ins):
    """Only names of things that a user would have, and sizes, are changed. Commands, flags and keys are the page's."""
    words = [stand_ins.get(word, word) for word in words]
    given, model = {word.partition("=")[0] for word in words}, f"model={stand_ins['MODEL']}"
    if words[0] == "fork":
        return [*words, "rounds=1", "tracking.enabled=false"]
    if words[0] == "doctor":
        return [*words, model, "tracking.enabled=false"]
    if words[0] not in ("run", "search", "train", "sweep", "preview"):
        return [*words, "eval.samples=2"] if words[0] == "eval" else words
    has_data = given & {"data.train", "data.frozen", "train.data", "smoke", "tool-use"} or any(
        word.startswith("examples/") for word in given
    )
    data = [] if has_data else ["data.train={source: small-sums, count: 40}"]
    return [*words, *([] if "model" in given else [model]), *data, *FEW, *SMALL]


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
    for name, part in (("train", sums[:32]), ("validation", sums[32:36]), ("test", sums[36:])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"question": q, "answer": a}) for q, a in part))
    for name in ("my.yaml", "mine.yaml"):
        (tmp_path / name).write_text("base: smoke\n")
    (tmp_path / "mine.py").write_text("def grade(response, problem): return True")
    for name, page in (("shop.py", "tools.md"), ("agent.py", "agents.md")):
        (tmp_path / name).write_text(re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs" / page).read_text())[0])
    for folder in ("examples", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def test_the_pages_hold_the_lines_that_are_expected():
    lines = [line for page in PAGES for line in command_lines(page)]
    mentions = sum(len(re.findall(r"mcts-dpo [a-z-]", without_scripts(page))) for page in PAGES)
    assert sum(line.startswith("mcts-dpo") for line in lines) == mentions - 1 > 30  # one is a heading
    assert any("--cron" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)], ids=lambda page: page.name)
def test_every_command_line_runs(page, workspace, smoke, flow, request):
    text = page.read_text()
    stand_ins = {"MODEL": str(smoke.model(0)), "RUN": "runs/a", "SOURCE": "mine.csv", "FILE": "exported.jsonl"}
    stand_ins |= {"model=MODEL": f"model={smoke.model(0)}", "Qwen/Qwen3-0.6B": str(smoke.model(0))}
    stand_ins |= {"gsm8k": "mine.csv", "500": "2", "runs/a@3": "runs/a@2"}
    stand_ins["model=Qwen/Qwen3-0.6B"] = stand_ins["model=MODEL"]
    made_here = re.findall(r"mcts-dpo run .*--out (\S+)", text)
    for name in {"runs/mine", "runs/a", "runs/b"} - {*made_here}:
        shutil.copytree(smoke.address, workspace / name)
    if "s3://" in "".join(command_lines(page)):
        request.getfixturevalue("s3")
    with writer_server() as writer:
        stand_ins["http://127.0.0.1:30000/v1"] = writer.url
        for line in command_lines(page):
            words = shlex.split(line, comments=True)
            if "--help" in words:
                with pytest.raises(SystemExit, match="0"):
                    flow(*words[1:])
            elif " ".join(words) not in RUN_ELSEWHERE:
                require(words[1:3] != ["data", "build"] or shutil.which("bwrap"), "bubblewrap")
                assert flow(*shrink(words[1:], stand_ins)).out, line


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_every_python_block_runs(page, workspace, flow, capsys):
    """test_plugins.py runs the files in examples/."""
    for block in python_blocks(page):
        exec(block, defined := {})
        if grade := defined.get("grade"):
            assert grade("So it ends", Problem(columns={"last word": "ends"}))
        else:
            assert capsys.readouterr().out


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings
            ]


def test_the_map_names_only_what_exists():
    named = re.findall(
        r"`((?:flows|tasks|infra|mcts_core|tests)/[a-z_/.]*)`", (ROOT / "docs/architecture.md").read_text()
    )
    assert len(named) > 40 and [name for name in named if not (ROOT / name).exists()] == []


def test_an_objective_with_a_setting_of_its_own_is_one_file_and_one_line(tmp_path):
    [source] = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    (tmp_path / "hinge.py").write_text(source)
    script = """
from mcts_core.config.built_in import OBJECTIVES
OBJECTIVES["hinge"] = "hinge:hinge"
from flows.recipes.configuring import load_config
from mcts_core.config.readers import read_by
for objective in ("hinge", "dpo"):
    config = load_config("smoke", [f"train.objective={objective}", "train.hinge_margin=2"])
    print(read_by(config, ["train"]).get("train.hinge_margin"))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["2.0", "None"], done.stderr
