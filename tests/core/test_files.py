"""Users' files: however they were saved, the same problems; if broken, a message that says where and why."""

import csv
import datetime
import gzip
import io
import json
from collections import Counter
from contextlib import suppress

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.data import sources
from mcts_core.config import Source
from mcts_core.errors import UserError
from tests.support.needs import DATA, needs_data

ROWS = [('Café: "2, 3"; what?', "007"), ("Half\nof €1?", "1/2"), ("Price?", "3.10")]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]


def table(delimiter=",", ending="\n", above=(), header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(
        [*above, header, ROWS[0], (), ("", ""), *ROWS[1:]]
    )
    return text.getvalue()


def workbook(*rows, formats=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cell, pattern in formats:
        book.active[cell].number_format = pattern
    book.save(file)
    return file.getvalue()


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file := io.BytesIO())
    return file.getvalue()


JSON_LINES = "\n\n".join(map(json.dumps, RECORDS))
FORMS = {
    "jsonl": JSON_LINES,
    "jsonl with a bare number": JSON_LINES.replace('"3.10"', "3.10"),
    "jsonl, utf-16": JSON_LINES.encode("utf-16"),
    "json": json.dumps(RECORDS, indent=2),
    "json, fenced": f"// exported\n```json\n{json.dumps(RECORDS)}\n```",
    "json, wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "gzip": gzip.compress(JSON_LINES.encode()),
    "csv": table(),
    "csv, fenced": f"```csv\n{table()}```\n",
    "csv, bom and crlf": table(ending="\r\n").encode("utf-8-sig"),
    "csv, windows": table(";").encode("cp1252"),
    "csv, title": table(";", above=[("Quiz, part 1",), ("Question",), ()], header=(" QUESTION ", "Final Answer")),
    "tsv, utf-16 without a mark": table("\t").encode("utf-16-le"),
    "parquet": parquet(),
    "parquet, gzip": gzip.compress(parquet()),
    "xlsx": workbook(["Quiz"], [], ["Question", "Answer"], *ROWS),
    "xlsx, numbers": workbook(
        ["question", "answer"],
        *zip([row[0] for row in ROWS], (7, 0.5, 3.1), strict=True),
        formats=[("B2", "000"), ("B3", "# ?/?"), ("B4", "0.00")],
    ),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("files") / "data"

    def read(content, **options):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(sources.problems(Source(source=str(file), **options)))

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_problems(read, form):
    assert [(problem.question, problem.answer) for problem in read(FORMS[form])] == ROWS


BROKEN = [
    ("", "is empty"),
    ('{"question": "a", "answer": 1}\n{"question": "b", ', "line 2: not valid JSON"),
    ('[{"question": "a", "answer": 1}', "cut short"),
    ('{"question": "a", "answer": 1}\n{"question": "b"}', "line 2: some rows have an answer"),
    ('{"question": "a", "problem": "b", "answer": 1}', "could each be the question"),
    ('{"question": "a", "answer": 1, "answer": 2}', "given twice"),
    ('{"question": "a", "choices": ["x", "y"], "answer": 1}', "from 0 or from 1"),
    (json.dumps({"question": "a", "choices": list("abcdefghijk"), "answer": "A"}), "2 to 10 options"),
    ('{"question": ' + "[" * 99 + "]" * 99 + "}", "nested more than 32"),
    ('{"question": ' + "[" * 99_999, "nested more than 32"),
    (gzip.compress(b'{"question": "' + b"a" * 20_000_000), "over the limit"),
    ("question,answer\n" + "a" * 2_000_000, "line 2: the row is over the limit"),
    ("question,answer\nOne, two?,3\n", "line 2: more cells"),
    ('question,answer\na,1\n"open,2\nb,3\n', "line 3: a quotation mark"),
    ("question;answer\nHalf of 7?;3,5\n", "decimal comma"),
    ('{"question": "1+1?", "choices": ["1", "2"], "answer": 1}', "index_from"),
    ('{"question": ["a", "b"], "answer": ["1", "2"]}', "a list for each column"),
    ("question;answer\n9/8?;1,125\n", "decimal comma"),
    ("question,answer\n1/0?,#DIV/0!\n", "answer is missing"),
    ("Frage,Antwort\na,1\n", "map the columns"),
    ('{"question": "a", "choices": ["x", "y"], "answer": "²"}', "is not an option"),
    ('question,choices,answer\nMoons?,"[""1"", ""2""]",1\n', "index_from"),
    ('{"question": "a", "tests": ["def check(f):\\n assert f(1) == 2", "assert True"]}', "check nothing"),
    (gzip.compress(JSON_LINES.encode())[:-20], "cut short"),
    (workbook(["question", "answer"], ["a", datetime.date(2020, 1, 2)]), "row 2: the spreadsheet made"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_what_is_broken_or_ambiguous_is_named(read, content, message):
    with pytest.raises(UserError, match=f"data.*{message}"):
        read(content)


def test_columns_and_encoding_can_be_given(read):
    content = "Вопрос,Ответ\nСколько?,1\n".encode("cp1251")
    [problem] = read(content, encoding="cp1251", columns={"question": "вопрос", "answer": "Ответ"})
    assert (problem.question, problem.answer) == ("Сколько?", "1")


@pytest.mark.parametrize(
    "content",
    [
        "Question,A,B,C,Answer\nWhich?,x,y,z,b",
        "question,option 1,option 2,option 3,correct answer\nWhich?,x,y,z,y",
        "question,option0,option1,option2,answer\nWhich?,x,y,z,B",
        "question,choices,answer\nWhich?,x|y|z,(B)",
        "question,options,answer\nWhich?,\"['x', 'y', 'z']\",B) y",
        '{"question": "Which? (A) x (B) y (C) z", "answer": "B", "answer_content": "y"}',
        '{"question_stem": "Which?", "choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"}',
        '{"question": "Which?", "options": {"A": "x", "B": "y", "C": "z"}, "answer": "B"}',
    ],
)
def test_forms_of_multiple_choice(read, content):
    [problem] = read(content)
    assert (problem.kind, problem.question, problem.choices, problem.answer) == (
        "choice",
        "Which?",
        ("x", "y", "z"),
        "B",
    )


def test_an_index_as_the_answer_and_marks_inside_options(read):
    assert read('{"question": "1+1?", "choices": ["1", "2"], "answer": 1}', index_from=0)[0].answer == "B"
    [problem] = read(json.dumps({"question": "Which?\nA. Vitamin A.\nB. Vitamin C.\nC. Vitamin D.", "answer": "C"}))
    assert problem.choices == ("Vitamin A.", "Vitamin C.", "Vitamin D.")


def test_arithmo_programs_are_counted_not_run(tmp_path, caplog):
    rows = [{"question": "a", "answer": "2 + 2 = 4. The answer is 4."}, {"question": "b", "answer": "x = 1\nprint(x)"}]
    (file := tmp_path / "arithmo.json").write_text(json.dumps(rows))
    [problem] = sources.problems(Source(source=str(file)), skipped=(skipped := Counter()))
    assert (problem.answer, problem.solution, skipped.total()) == ("4", rows[0]["answer"], 1)


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Why?"},
        {"chosen": "\n\nHuman: Why?\n\nAssistant: So.", "rejected": "\n\nHuman: Why?\n\nAssistant: No."},
        {"question": "Why?", "answer": "So.", "feedback": {"rating": ["Good"], "explanation": ["Fine"]}},
    ],
)
def test_open_ended_prompts(read, row):
    assert [(p.kind, p.question, p.answer) for p in read(json.dumps(row))] == [("open", "Why?", "")]


KEYS = st.sampled_from(
    ["question", "answer", "choices", "solution", "text", "label", "stem", "tests", "kind", "distractor1"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("AB(). #\n[1", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from(sorted(FORMS)), st.integers(0, 6000), st.binary(max_size=4), st.dictionaries(KEYS, VALUES))
def test_readers_raise_nothing_but_their_own_error(read, form, place, junk, row):
    whole = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    place %= len(whole)
    for content in (whole[:place], whole[:place] + junk + whole[place + 2 :], json.dumps({"question": "q"} | row)):
        with suppress(UserError):
            assert all(problem.question for problem in read(content))


PUBLIC = {
    "gsm8k/train.jsonl": (7473, "72"),
    "gsm8k/test.jsonl": (1319, "18"),
    "math/math500_test.jsonl": (500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
    "math/train_2000.jsonl": (2000, "0"),
    "arc_challenge/ARC-Challenge-Test.jsonl": (1150, "C"),
    "arc_challenge/ARC-Challenge-Dev.jsonl": (294, "D"),
    "arc_challenge/hf_train.jsonl": (1056, None),
    "arc_challenge/hf_test.jsonl": (1172, "C"),
    "arc_easy/hf_train.jsonl": (2251, "B"),
    "arc_easy/hf_test.jsonl": (2376, "A"),
    "openbookqa/train.jsonl": (4957, "D"),
    "openbookqa/dev.jsonl": (500, "A"),
    "openbookqa/test.jsonl": (500, "B"),
    "commonsenseqa/train_rand_split.jsonl": (9741, "A"),
    "commonsenseqa/dev_rand_split.jsonl": (1221, "A"),
    "commonsenseqa/hf_validation.jsonl": (1221, "A"),
    "sciq/valid.json": (1000, None),
    "sciq/test.json": (1000, None),
    "aqua_rat/dev.json": (254, "A"),
    "aqua_rat/test.json": (254, "A"),
    "svamp/SVAMP.json": (1000, "51.0"),
    "mawps/AddSub.json": (395, "43"),
    "mawps/MultiArith.json": (600, "39.0"),
    "mawps/SingleEq.json": (508, "43.0"),
    "mawps/singleop.jsonl": (562, "14.0"),
    "prm800k/phase1_test.jsonl": (106, "29"),
    "prm800k/phase2_sample.jsonl": (9, None),
}


@needs_data
@pytest.mark.parametrize("file", PUBLIC)
def test_public_files_need_no_flags(file):
    problems, (count, first) = list(sources.problems(Source(source=str(DATA / file)))), PUBLIC[file]
    assert len(problems) == count and first in (None, problems[0].answer)
    assert sum(problem.kind != problems[0].kind for problem in problems) <= 5 * ("math/" in file)  # with options
    assert not any("<<" in p.solution for p in problems if "gsm" in file)
    for problem, row in zip(problems, sources.rows(Source(source=str(DATA / file))), strict=True):
        if key := row.values.get("answerkey") or row.values.get("correct"):
            assert problem.answer == key.translate(str.maketrans("12345", "ABCDE"))
        elif text := row.values.get("correctanswer"):
            assert problem.choices["ABCD".index(problem.answer)] == text.strip()
    assert "sciq" not in file or min(Counter(problem.answer for problem in problems).values()) > 200


@pytest.mark.parametrize("control", ["\x1b[31m", "\x08", "\x07"])
@pytest.mark.parametrize("word", ["Cafe", "Café"])
def test_a_control_character_does_not_make_a_file_binary(read, control, word):
    problems = read(f"question,answer\n{control}{word} 1+1?,2\n2+2?,4\n")
    assert [problem.answer for problem in problems] == ["2", "4"] and word in problems[0].question


@pytest.mark.parametrize("place", [0, 1])
def test_a_pair_without_a_prompt_among_pairs_with_one_is_refused(tmp_path, cli, place):
    rows = [{"prompt": "3+4?", "chosen": "It is 7.", "rejected": "It is 8."} for _ in range(2)]
    del rows[place]["prompt"]
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert f"line {place + 1}: the pair's question is missing" in cli("data", "show", file, code=2).err
