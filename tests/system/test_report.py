"""The report, in a browser."""

import random
import re
import shutil
from collections import Counter

import pytest

from flows.recipes.configuring import load_config
from flows.scheduling.table import Stage, perform
from infra.run import Run
from infra.runs.views.history import note_ending
from mcts_core.search.tree import Node
from tasks.report import render_report, trees
from tests.support.browser import browser_page
from tests.support.stand_ins import BASE, METHODS, advance

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_ins")]
HOSTILE = '</script><script>document.title="run"</script><img src=x onerror="document.title=1">'
HOSTILE += " $\\href{javascript:1}{x}$ {{script}}"
ORDINARY = ["$ 118.54 on speakers and $ 106.33", "$20% of 50 = 10$", "```py\nx = '$a_b$'\n```", "$" + "x+" * 900 + "$"]


def config_of(method="repair", *more):
    sizes = ["rounds=2", "search.problems=16", "data.validation_size=10", "data.test_size=10"]
    return load_config("smoke", [*BASE, *METHODS[method], *sizes, *more])


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page


@pytest.fixture
def show(browser, tmp_path):
    def opened(*records, width=1280):
        (file := tmp_path / f"{random.random()}.html").write_text(render_report(*records))
        browser.set_viewport_size({"width": width, "height": 900})
        browser.goto(file.as_uri())
        return browser

    yield opened
    assert browser.errors == []


def with_text(monkeypatch, text, nodes=0):
    shown = trees._tree

    def altered(tree, *rest):
        for _ in range(nodes):
            tree.attach(tree.nodes[-1], Node([1], [0.0]))
        for node in tree.nodes:
            node.text = text
        tree.question = text
        return shown(tree, *rest)

    monkeypatch.setattr(trees, "_tree", altered)


def test_it_opens_with_the_state_and_says_only_what_was_measured(tmp_path, show):
    with Run(str(tmp_path / "run"), config_of("repair", "rounds=10", "eval.every=10")) as run, run.writer.advancing():
        for name, number in [("prepare", 0), ("train", 0), ("evaluate", 0), ("search", 1), ("pairs", 1), ("train", 1)]:
            perform(run, Stage(name, number))
        page = show(run.record)
        header = page.locator("header").inner_text()
        assert "Running, with 1 of 10 rounds" in header and "Only round 0 has been evaluated" in header
        assert "beaten" not in header and page.get_by_role("img", name="Right at the first try").count() == 1
        note_ending(run.record, "FAILED", "the loss became non-finite")
    assert re.match(r"Failed, with 1 of 10.*non-finite", show(run.record).locator(".state").inner_text(), re.DOTALL)
    page = show(advance(tmp_path / "run", config_of("repair", "eval.every=10", "search.leaves=3")))
    assert page.locator(".state").inner_text().startswith("Finished")
    assert "2\tsearch.leaves is 3 (was 6)" in page.locator(".changes").inner_text()
    assert page.locator("line.change").count() > 0


def test_text_is_shown_as_it_was_written_and_stays_text(tmp_path, show, monkeypatch):
    record, text = advance(tmp_path / "run", config_of()), "\n".join([HOSTILE, *ORDINARY])
    with_text(monkeypatch, text)
    page = show(record, width=390)
    assert page.locator(".question > .text").inner_text() == page.locator(".card .text").first.inner_text() == text
    assert page.locator("main img, main script, main [href]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    (host := tmp_path / "host.html").write_text("<iframe sandbox='allow-scripts' width=1200 height=900></iframe>")
    page.goto(host.as_uri())  # as MLflow shows it
    page.evaluate(
        "html => document.querySelector('iframe').src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))",
        render_report(record),
    )
    assert "</script><script>" in page.frame_locator("iframe").locator(".question").inner_text()
    assert [url for url in requests if not url.startswith("blob:")] == [host.as_uri()]


def test_it_stays_under_10_mb(tmp_path, monkeypatch):
    record = advance(tmp_path / "run", config_of())
    with_text(monkeypatch, "<é" * 50_000, nodes=20)
    assert 1 << 20 < len(render_report(record).encode()) < 10_000_000


def test_its_trees_are_a_fair_sample_that_can_be_searched(tmp_path, show, monkeypatch):
    record = advance(
        tmp_path / "run", config_of("repair", "data.train.count=400", "search.problems=120", "search.leaves=1")
    )
    every = [tree for number in (1, 2) for tree in record.trees(number)]
    page = show(record)
    assert page.locator(".extent").inner_text() == "All 240 trees of the run."
    page.get_by_label("All outcomes").select_option(label="unsolved")
    assert page.locator(".matches").inner_text() == f"{sum(not tree.solved for tree in every)} of 240 match."
    page.get_by_label("All outcomes").select_option(index=0)
    page.get_by_label("Search").fill(wanted := every[200].text(every[200].final).partition("\n")[0].upper())
    assert (
        page.locator(".matches").inner_text().startswith(f"{sum(wanted in t.text(t.final).upper() for t in every)} of")
    )

    monkeypatch.setattr(trees, "MOST_TREES", 100)
    assert "100 of the run's 240 trees; 140 are left out" in show(record).locator(".extent").inner_text()
    solved = Counter(tree["solved"] for tree in trees.sample_of_trees(record)["shown"])[True]
    assert solved / 100 == pytest.approx(sum(tree.solved for tree in every) / 240, abs=0.1)


def test_it_marks_the_first_answer_the_changed_token_and_what_was_trained_on(tmp_path, show):
    page = show(advance(tmp_path / "run", config_of()))
    page.get_by_label("All outcomes").select_option(label="solved after a wrong first answer")
    assert page.locator(".card:has(.tag.first) .tag.wrong").count() == 1 and page.locator(".card mark").count() > 0
    assert page.locator(".card.reinforced .tag.correct").count() == 1
    assert page.locator(".card.reinforced .tag.wrong").count() == 0
    assert "rejected" not in page.locator(".legend").inner_text()

    page = show(advance(tmp_path / "grpo", config_of("sample")))
    page.get_by_label("All outcomes").select_option(label="trained on")
    assert page.locator(".card.discouraged .tag.wrong").count() == page.locator(".tag.wrong").count() > 0
    page = show(advance(tmp_path / "pairs", config_of("puct")))
    page.get_by_label("All outcomes").select_option(label="trained on")
    assert page.locator(".card.chosen").count() > 0 and page.locator(".card.rejected").count() > 0


@pytest.mark.parametrize("width", [1280, 390])
def test_two_runs_with_one_name_are_told_apart_and_compared(tmp_path, show, width):
    first = advance(tmp_path / "a/run", config_of("repair", "engine.max_requests=128"))
    second = advance(shutil.copytree(first.address, tmp_path / "b/run"), config_of("repair", "engine.max_requests=5"))
    page = show(first, second, width=width)
    assert re.match(r"Cannot tell.*b/run.*a/run.*\+0.0 points \(95% interval -", page.locator(".verdict").inner_text())
    assert "engine.max_requests\t128\t5" in page.locator("main").inner_text()
    verdicts = [[p.verdict for p in first.predictions(n, "eval-validation-greedy")] for n in (0, first.best() or 2)]
    neither = sum("correct" not in each for each in zip(*verdicts, strict=True))
    page.get_by_label("Problems").select_option(label=f"Solved by neither ({neither})")
    assert page.locator(".flip").count() == neither
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_rewards_have_their_parts_and_an_axis_of_their_own(tmp_path, show):
    (tmp_path / "own.py").write_text(
        "def size(response, problem):\n    return len(response)\n\n\ndef one(response, problem):\n    return 1\n"
    )
    own = f"grading.function=[{tmp_path}/own.py:size, {tmp_path}/own.py:one]"
    page = show(advance(tmp_path / "rewarded", config_of("sample", own)), advance(tmp_path / "graded", config_of()))
    assert re.search(r"size \d+, one 1", page.locator(".parts").first.inner_text())
    assert [page.get_by_role("img", name=f"{kind}, by round").count() for kind in ("Accuracy", "Mean reward")] == [1, 1]


def test_all_time_is_accounted_for_going_back_draws_what_is_picked_and_there_is_a_dark_theme(tmp_path, show):
    record = advance(tmp_path / "run", config_of())
    page = show(record)
    rows = [line.split("\t")[0] for line in page.locator(".time").inner_text().split("\n")]
    assert {"warm start", "evaluation", "search", "train", "total"} <= set(rows)
    page.get_by_label("Tree").select_option(index=3)
    page.goto("about:blank")
    page.go_back()
    picked = page.get_by_label("Tree").locator("option:checked").inner_text()
    assert picked.endswith(page.locator(".question > .text").inner_text())
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 31)"
    page.emulate_media(color_scheme="light")
