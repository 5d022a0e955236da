import json

import pytest

from jaxpo import InputError
from jaxpo.data import procedural
from jaxpo.data.order import tasks_for_step
from jaxpo.data.sources import Task, read_source
from jaxpo.data.store import Store

ROWS = [{"prompt": "caf\u00e9 \u2028 one", "answer": "007"}, {"prompt": "two", "answer": 7}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
        ("\n\n" + "\n  \n".join(LINES)).encode("utf-16"),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode(),
        json.dumps({"version": 1, "data": ROWS}, indent=2).encode(),
    ],
)
def test_jsonl_and_json_give_the_same_rows(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    assert [task.row for task in read_source(str(tmp_path / "data"))] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": \n', "data, line 3: not valid JSON"),
        (b'[\n{"a": 1},\n{"a" 2}]', "data, line 3: not valid JSON"),
        (b'{"a": 1}\n[1, 2]', "data, line 2: a row must be a JSON object"),
        (b'[{"a": 1}, "text"]', "data, row 2: a row must be a JSON object"),
        (b'{"a": "caf\xc3\xa9"}\n{"a": "caf\xe9"}', "data is not UTF-8"),
        (b'{\n"train": [{"a": 1}], "test": [{"a": 2}]}', "several lists of rows"),
        (b"[" * 100_000, "nested deeper than the limit of 64"),
        (b"\n", "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_names_the_line(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_source(str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sumz", "Did you mean 'sums'"),
        ("sums:belo=3", "Did you mean 'below'"),
        ("sums:below=-1", "positive whole number"),
        ("sums@dev", "no split 'dev'"),
        ("sums:below=1@test", "too few"),
        (f"{__file__}/rows.jsonl", "There is no data file"),
    ],
)
def test_a_bad_source_is_explained(source, message):
    with pytest.raises(InputError, match=message):
        read_source(source)


SOLVERS = {
    "sums": lambda prompt: str(sum(map(int, prompt[len("What is ") : -1].split(" + ")))),
    "reverse": lambda prompt: "".join(reversed(prompt[len("Reverse ") : -1])),
    "sort": lambda prompt: " ".join(sorted(prompt[len("Sort ") : -1].split(), key=int)),
}


@pytest.mark.parametrize(
    "spec", ["sums", "sums:below=20", "sums:terms=3", "reverse:length=3", "sort:length=4,below=30"]
)
def test_built_in_tasks_are_right_and_their_splits_are_disjoint(spec):
    splits = [procedural.generate(spec, split) for split in ("train", "validation", "test")]
    prompts = [row["prompt"] for rows in splits for row in rows]
    assert len(set(prompts)) == len(prompts) and all(len(rows) >= 40 for rows in splits)
    solve = SOLVERS[spec.partition(":")[0]]
    assert all(row["answer"] == row["completion"] == solve(row["prompt"]) for rows in splits for row in rows)


@pytest.mark.parametrize("spec", ["sums:below=20", "reverse:length=4", "sort:length=5"])
def test_a_built_in_pair_is_the_answer_over_one_with_a_single_character_changed(spec):
    plain, pairs = procedural.generate(spec, "test"), procedural.generate(f"{spec},pairs", "test")
    assert [(row["prompt"], row["answer"]) for row in plain] == [(row["prompt"], row["chosen"]) for row in pairs]
    assert all(sum(a != b for a, b in zip(row["chosen"], row["rejected"], strict=True)) == 1 for row in pairs)


def test_a_sum_is_never_held_out_while_its_mirror_image_is_trained_on():
    def problems(spec, split):
        return {frozenset(row["prompt"][8:-1].split(" + ")) for row in procedural.generate(spec, split)}

    assert not problems("sums", "train") & problems("sums:below=20", "test")


def test_difficulty_changes_the_problems():
    assert {len(row["answer"]) for row in procedural.generate("reverse:length=9", "test")} == {9}
    assert max(int(row["answer"]) for row in procedural.generate("sums:below=20", "train")) <= 38


def test_batches_are_full_and_each_epoch_holds_every_row_once():
    tasks = [Task({"n": n}, "") for n in range(5)]

    def stream(seed):
        return [task for step in range(1, 6) for task in tasks_for_step(tasks, 3, seed, step)]

    order = [task.row["n"] for task in stream(0)]
    assert [task.id for task in stream(0)] == list(range(15))
    assert all(sorted(order[start : start + 5]) == list(range(5)) for start in (0, 5, 10))
    assert order[:5] != order[5:10] and stream(0) == stream(0) != stream(1)


def test_the_fingerprint_follows_the_content_alone():
    def fingerprint(tasks):
        return Store(tasks).fingerprint

    assert fingerprint([Task({"a": 1, "b": 2}, "here")]) == fingerprint([Task({"b": 2, "a": 1}, "there")])
    assert fingerprint([Task({"a": 1}, "")]) != fingerprint([Task({"a": "1"}, "")])


def test_more_rows_of_a_task_extend_its_split_and_stay_apart_from_the_others():
    usual, more, train = (
        [row["prompt"] for row in procedural.generate(spec, split)]
        for spec, split in [("sort:length=6", "test"), ("sort:length=6,rows=1000", "test"), ("sort:length=6", "train")]
    )
    assert len(set(more)) == 1000 and more[:256] == usual and not set(more) & set(train)
