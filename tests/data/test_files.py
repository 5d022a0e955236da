"""A file as people save it gives the rows of a clean one, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import random
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from jaxpo import InputError
from jaxpo.data import files
from jaxpo.data.sources import read_source
from jaxpo.methods.papers.grape.rubrics import read_rubric
from jaxpo.sweeps.spec import read_spec

ROWS = [
    {"prompt": "Café; “tea”, or not?", "answer": "007", "task_type": "a", "weight": 1.5},
    {"prompt": 'He said "go"\non two lines', "answer": "NA", "task_type": "b", "weight": 2},
    {"prompt": " 1+1=", "answer": "1,000", "task_type": "true", "weight": -0.25},
    {"prompt": "Last", "answer": "12", "task_type": "c", "weight": 0},
]
NAMES, CELLS = list(ROWS[0]), [list(row.values()) for row in ROWS]
BLANK = [""] * 4


def table(*records, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(records or [NAMES, *CELLS])
    return text.getvalue()


def parquet(rows):
    stored = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table(rows) if isinstance(rows, dict) else pyarrow.Table.from_pylist(rows), stored
    )
    return stored.getvalue()


TEXTS = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS),
    "json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "json within an object on one line": json.dumps({"data": ROWS}),
    "indented objects in a row": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "json with other names": json.dumps([{k.title().replace("_", " "): v for k, v in row.items()} for row in ROWS]),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "declared separator": "sep=;\n" + table(delimiter=";"),
    "title": "Homework, week 3\n\n" + table(delimiter=";"),
    "padded title": table(["Homework", "", "", ""], ["Saved today", "", "", ""], BLANK, NAMES, *CELLS),
    "blank rows": table(BLANK, NAMES, [], *CELLS[:2], BLANK, *CELLS[2:], BLANK),
    "blank columns": table(*(["", *record, "", ""] for record in (NAMES, *CELLS))),
    "an index": table(["", *NAMES], *([number, *record] for number, record in enumerate([*CELLS, BLANK]))),
    "other names": table([" PROMPT", "Answer ", "Task Type", "weight"], *CELLS),
    "repeated header": table(NAMES, *CELLS[:2], NAMES, *CELLS[2:]),
    "guarded zeros": table().replace("007", '"=""007"""'),
    "spaces after commas": "".join(
        ", ".join(f'"{cell}"' if " " in cell or "," in cell else cell for cell in cells) + "\n"
        for cells in ([str(cell).replace('"', '""') for cell in record] for record in (NAMES, *CELLS))
    ),
}
SAVINGS = {
    "utf-8": str.encode,
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def rows_of(content, folder):
    (folder / "data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return [task.row for task in read_source(str(folder / "data.txt"))]


@pytest.mark.parametrize("form", TEXTS)
def test_every_form_saved_in_every_way_gives_the_same_rows(tmp_path, form):
    for saving, save in SAVINGS.items():
        found = [{k: v for k, v in row.items() if k != "Weight"} for row in rows_of(save(TEXTS[form]), tmp_path)]
        assert json.dumps(found, sort_keys=True) == json.dumps(ROWS, sort_keys=True), saving


def test_parquet_gives_the_same_rows_and_no_null_fields_in_messages(tmp_path):
    assert rows_of(parquet(ROWS), tmp_path) == ROWS == rows_of(gzip.compress(parquet(ROWS)), tmp_path)
    chats = [{"messages": [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "f"}]}]
    assert rows_of(parquet(chats), tmp_path) == chats


@pytest.mark.parametrize("seed", range(20))
def test_any_cells_come_back_as_they_were_written(tmp_path, seed):
    rng, pieces = random.Random(seed), [",", ";", "\t", "|", '"', "\n", " ", "é", "0", "7", "NA", "[", "{"]
    names = rng.choice([["prompt", "answer"], ["frage", "text", "notiz"]])
    cells = [["x" + "".join(rng.choices(pieces, k=rng.randrange(8))) for _ in names] for _ in range(rng.randint(1, 80))]
    found = rows_of(table(names, *cells, delimiter=rng.choice(",;\t")), tmp_path)
    assert found == [dict(zip(names, record, strict=True)) for record in cells]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt,gold\na,007\nb,7", [{"prompt": "a", "gold": "007"}, {"prompt": "b", "gold": "7"}]),
        ("prompt;gold\n1;0,5\n2;1.50", [{"prompt": "1", "gold": "0,5"}, {"prompt": "2", "gold": "1.50"}]),
        ("answer,n\n7,\n,3", [{"answer": "7", "n": None}, {"answer": None, "n": 3}]),
        ('prompt\ttests\nHe said "Hi"\t["a"]', [{"prompt": 'He said "Hi"', "tests": ["a"]}]),
        ('prompt\tanswer\n[{"role": "user"}]\t[1]', [{"prompt": [{"role": "user"}], "answer": "[1]"}]),
        ("prompt\nYes, please\ntext", [{"prompt": "Yes, please"}, {"prompt": "text"}]),
        ("prompt\n\"[{'role': 'user'}]\"\nHi", [{"prompt": [{"role": "user"}]}, {"prompt": "Hi"}]),
        ("\ufeffprompt,n\na,1\n\ufeffPrompt,N\nb,2\n\x1a", [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2}]),
        ('\ufeff{"a": 1}\n' * 2, [{"a": 1}] * 2),
        ('q,a\n"Add.\nInput:\n1 2",x', [{"q": "Add.\nInput:\n1 2", "a": "x"}]),
        ('q,a\nx,"So:\n| Text | Label |\n"', [{"q": "x", "a": "So:\n| Text | Label |\n"}]),
        ("q,kind\n2+2,sum\nWhy?,question", [{"q": "2+2", "kind": "sum"}, {"q": "Why?", "kind": "question"}]),
        ("prompt,\na,\nb", [{"prompt": "a"}, {"prompt": "b"}]),
        ("prompt\n" + "a\n" * 60 + "b, c", [{"prompt": "a"}] * 60 + [{"prompt": "b, c"}]),
        (parquet({"answer": pyarrow.array([0.1], "float32")}), [{"answer": 0.1}]),
        ('{"testCases": 1, "Prompt": "a"}', [{"testCases": 1, "testcases": 1, "prompt": "a"}]),
    ],
)
def test_a_cell_is_retyped_only_where_nothing_is_lost(tmp_path, content, expected):
    assert rows_of(content, tmp_path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,answer\na,1\nb, c,2", "line 3: more cells than the header on line 1 has names. Put quotes"),
        ('prompt,answer\n"a\nb",1\n"c,2\nd,3', "line 4: not valid CSV"),
        ("prompt,Prompt\na,b", "line 1: 2 columns are named 'prompt'"),
        ("prompt,answer\na,1\nanswer,prompt\n2,b", "line 3: the header again, in another order"),
        ("prompt,n\n[{'role': 'user'} {'role': 'tool'}],1", "line 2: column 'prompt' starts as a list of messages"),
        ('prompt\tn\n"a\nb"\t1\n"c" d\t2', "line 4: not valid CSV"),
        ("| prompt | answer |\n|---|---|\n| a | 1 |", "is a Markdown table"),
        (parquet({"at": pyarrow.array([2**60], "timestamp[us]")}), "a date or a time that cannot be read"),
        ("prompt;answer;n\na;1;2\nTotal;;1.204,5\n;;\n", "line 3 looks like a row of totals. Remove it"),
        ("```csv\nprompt,answer\na,1\nb,2\n```\n", "line 5 looks like the end of a code block"),
        ("prompt,answer\n", "has no rows"),
        ('```json\n{"prompt": "a"}\n```', "is JSON below '```json'. Remove that line"),
        ("prompt\na\nb\0", "line 3: a NUL character"),
        ("prompt,answer\nЖизнь,1".encode("cp1251"), "is not UTF-8 text, near 'prompt,answer.*Save it as UTF-8"),
        (TEXTS["jsonl"].encode("cp1252"), "is not UTF-8 text"),
        ("a,1\nb,2\nprompt,answer\nc,3", "line 3 looks like the header, but there are rows above it"),
        ("2+2?,\n3+3?,\nprompt,answer\ne,f", "line 3 looks like the header"),
        ("a;b\nc;d\nprompt,completion\ne,f", "line 3 looks like the header"),
        ("My prompts\nprompt\nHi", "line 2 looks like the header"),
        ("Title\nq\ta\nx\ty", "line 2: more cells .* remove any title"),
        ("prompt,answer\na,1\nb\nc,3", "line 3: fewer cells than the header"),
        ("prompt,answer,\na,1,\nb, c,2", "line 3: more cells"),
        ("prompt,,answer\na,b,1", "line 2: cell 2 is in a column with no name"),
        ('prompt\tn\n"Hi" he said\t1', "line 2: not valid CSV"),
        (b"PK\x03\x04...", "is a workbook or a zip archive. Save its sheet as CSV"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (gzip.compress(table().encode())[:-12], "damaged or unfinished gzip file"),
        (parquet(ROWS)[:-12], "damaged or unfinished Parquet file"),
        ('{"a": ' * 65 + "1" + "}" * 65, "line 1: nested deeper than the limit of 64"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\0" not in value and len(value) < 60 else "",
)
def test_a_file_that_is_ambiguous_or_broken_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"data.txt.*{message}"):
        rows_of(content, tmp_path)


@pytest.mark.parametrize("last", ["Total of 2 and 3?,5", "total,whole", "sum,"])
def test_rows_that_only_mention_a_total_are_data(tmp_path, last):
    rows = rows_of(f"prompt,answer\nTotal,5\n{last}", tmp_path)
    assert [row["prompt"] for row in rows] == ["Total", last.partition(",")[0]]


def test_an_endless_line_is_refused_in_little_memory(tmp_path):
    (tmp_path / "rows").write_bytes(gzip.compress(b'{"a": "') + gzip.compress(b"x" * 2**22) * 32)
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1: longer than the limit of 16,777,216"):
        read_source(str(tmp_path / "rows"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * files.LONGEST_LINE


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, TEXTS["csv"].encode())
    os.close(writing)
    assert [task.row for task in read_source(f"/dev/fd/{reading}")] == ROWS
    os.close(reading)


@pytest.mark.parametrize("saving", SAVINGS)
def test_sweep_and_rubric_files_are_read_the_same_way(tmp_path, saving):
    (tmp_path / "sweep").write_bytes(SAVINGS[saving]('method = "sft"\nseeds = [1]\n[arms."café"]\n'))
    (tmp_path / "rubric").write_bytes(SAVINGS[saving]('[[item]]\nname = "a"\ncriterion = """Café\nopen?"""\n'))
    assert read_spec(tmp_path / "sweep").arms[0].name == "café"
    assert read_rubric(tmp_path / "rubric").categories[""][0].criterion == "Café\nopen?"


@pytest.mark.parametrize(
    ("text", "message"),
    [("#" * 2**21, "larger than the limit"), ("a = " + "[" * 5000, "nested too deeply"), ("a = “b”", "curly quotes")],
    ids=["large", "deep", "curly"],
)
def test_a_sweep_file_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "sweep").write_text(text)
    with pytest.raises(InputError, match=message):
        read_spec(tmp_path / "sweep")


@pytest.mark.integration
def test_a_hub_data_set_is_read_by_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    for split, rows in (("train", ROWS[:3]), ("test", ROWS[3:])):
        (tmp_path / "set" / f"{split}.parquet").write_bytes(parquet([row | {"weight": 1} for row in rows]))
    answers = [[task.row["answer"] for task in read_source(f"hf:{tmp_path}/set{s}")] for s in ("@train[:2]", "@test")]
    assert answers == [["007", "NA"], ["12"]]
    with pytest.raises(InputError, match=r"@validation cannot be read.*test"):
        read_source(f"hf:{tmp_path}/set", "validation")


def test_a_hub_data_set_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install 'jaxpo\[hf\]'"):
        read_source("hf:some/set")
