import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.benchmarks import files, indexes
from jaxpo.benchmarks.search_qa import SETS, search_qa
from jaxpo.benchmarks.search_qa.corpus import Corpus
from jaxpo.benchmarks.search_qa.environment import exact_match
from jaxpo.data.sources import read_source
from jaxpo.errors import Unavailable
from tests import helpers
from tests.benchmarks.fixtures import search_qa as fixture

pytest.importorskip("tantivy")

QUESTION = {"question": "Which river?", "golden_answers": ["Orrin", "River Orrin"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fixture.write_fixture(tmp_path)
    return tmp_path


def act(environment, action, row=QUESTION):
    return environment.step(environment.reset(row)[0], action)[1]


def rows_of(source):
    return [task.row for task in read_source(f"benchmark:{source}")]


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_the_same_test_rows_in_either_kind_of_file(name):
    rows, own = rows_of(f"{name}@test"), name.replace("2wiki", "2wikimultihopqa")
    file = "dev" if name in ("hotpotqa", "2wiki", "musique") else "test"
    assert [row["question"] for row in rows] == [f"which river is longest, asks {own} {file} {n}?" for n in range(4)]
    assert rows[0]["golden_answers"] == ["Orrin", "River Orrin"] and rows == rows_of(f"{name}:files=search_r1@test")


def test_what_a_set_lacks_is_named(folder):
    assert "nq dev" in rows_of("nq@validation")[0]["question"]
    assert rows_of("hotpotqa") == rows_of("hotpotqa:files=search_r1")
    (folder / "flashrag/popqa/test.jsonl").unlink()
    helpers.write_rows(folder / "flashrag/nq/test.jsonl", [{"question": "Who?"}])
    for source, message in {
        "popqa@test": "Download popqa/test.jsonl from .*FlashRAG_datasets",
        "bamboogle": "has no split 'train'",
        "musique@validation": "has no split 'validation'",
        "nq:files=search_r1@validation": "--eval-data none",
        "musique:files=search_r1": "no train rows of musique",
        "nq:files=mine": "flashrag or search_r1",
        "nq@test": "without a question or golden_answers",
    }.items():
        with pytest.raises(InputError, match=message):
            rows_of(source)


@pytest.mark.parametrize(
    ("given", "answer", "is_right"),
    [
        ("The  ORRIN.", "orrin", True),
        ("Orrin river", "Orrin", False),
        ("U.S.", "us", True),
        ("well-known", "well known", False),
        ("1.5", "15", True),  # as in the papers, which have no rule for numbers
        ("1200.0", "1,200", False),
        ("“a” note", "“ ” note", True),
        ("A", "a", True),
        (" ", "A", False),
    ],
)
def test_exact_match_is_the_papers(given, answer, is_right):
    assert exact_match(given, ["other", answer]) == is_right


def test_a_search_shows_the_best_passages_and_an_answer_ends_the_episode():
    world = search_qa(results=2)
    assert act(world, "Hm. <search>Velland's mountain</search> <answer>Orrin</answer>").text == (
        '<information>Doc 1(Title: "Mount Sabe") Mount Sabe is the highest of the mountains in Velland.\n'
        'Doc 2(Title: "Orrin") The Orrin is the longest river of Velland.</information>'
    )
    assert "bread" in act(world, "<search>cafe</search>").text
    for nothing in ("zebra", "", "the", 'title:"( AND -*'):
        assert act(world, f"<search>{nothing}</search>").text == "<information></information>"
    answers = [act(world, action) for action in ("<answer>the river Orrin</answer>", "<answer>Sabe</answer>", "Orrin")]
    assert [(one.reward, one.done, one.valid) for one in answers] == [(1, 1, 1), (0, 1, 1), (0, 0, 0)]
    state, actions = world.reset(QUESTION)[0], []
    for _ in range(2):
        actions.append(world.expert(state))
        state = world.step(state, actions[-1])[0]
    assert actions == ["<search>Which river?</search>", "<answer>Orrin</answer>"]


def test_equal_passages_come_in_the_order_of_the_file(folder):
    rows = [{"title": f"t{n}", "text": "oak oak" if n == 150 else "oak elm"} for n in range(200)]
    found = Corpus(helpers.write_rows(folder / "own.jsonl", rows)).search("oak", 3)
    assert found == ['"t150"\noak oak', '"t0"\noak elm', '"t1"\noak elm']


def test_a_corpus_is_read_once_and_again_when_it_changes(folder, monkeypatch):
    first = search_qa()
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "_build", None)
        patch.setattr(files, "version", None)
        assert search_qa().version == first.version
    fixture.write_corpus(folder / "search_r1/wiki-18.jsonl.gz", ['"Zebra"\nIt has stripes.'])
    assert (second := search_qa()).version != first.version and "stripes" in act(second, "<search>zebra</search>").text


def test_a_bad_corpus_is_named_and_leaves_no_index(folder):
    archive = fixture.write_corpus(folder / "cut.gz", [os.urandom(100).hex() for _ in range(500)])
    archive.write_bytes(archive.read_bytes()[:30_000])
    for corpus, message in {
        archive: "damaged or unfinished archive",
        fixture.write_corpus(folder / "empty.gz", []): "has no passages",
        helpers.write_rows(folder / "own.jsonl", [{"text": "a"}, {"body": "b"}]): "row 2: a passage needs",
        folder / "none.jsonl": "no such file",
    }.items():
        with pytest.raises(InputError, match=message):
            search_qa(corpus=str(corpus))
    assert not [path for path in folder.glob("cache/jaxpo/indexes/passages*") if path.is_dir()]
    (folder / "search_r1/wiki-18.jsonl.gz").unlink()
    with pytest.raises(Unavailable, match="PeterJinGo/wiki-18-corpus"):
        search_qa()


def test_a_retriever_takes_the_place_of_the_corpus(folder):
    (folder / "search_r1/wiki-18.jsonl.gz").unlink()
    (file := folder / "echo.py").write_text("def echo(query, results):\n    return [f'T\\n{query}'] * results\n")
    world = search_qa(retriever=f"{file}:echo", results=1)
    assert act(world, "<search> hi </search>").text == "<information>Doc 1(Title: T) hi</information>"
    with pytest.raises(InputError, match="must return a list of texts"):
        act(search_qa(retriever=lambda query, results: query), "<search>hi</search>")
    with pytest.raises(InputError, match="not both"):
        search_qa(retriever=f"{file}:echo", corpus="a.jsonl")


@pytest.mark.integration
def test_builders_wait_for_each_other_and_take_over_from_a_killed_one():
    hanging = "lambda to: ((to / 'half').touch(), print(flush=True), input())"
    command = [sys.executable, "-c", f"from jaxpo.benchmarks import indexes; indexes.built('one', '', {hanging})"]
    builds = []

    def build(to):
        builds.append(to)
        (to / "whole").touch()

    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first,
    ):
        assert first.stdout.readline() == b"\n"
        waiting = [pool.submit(indexes.built, "one", "", build) for _ in range(3)]
        with pytest.raises(TimeoutError):
            waiting[0].result(0.2)
        first.kill()
        [folder] = {future.result() for future in waiting}
    assert len(builds) == 1 and os.listdir(folder) == ["whole"]  # noqa: PTH208


def test_on_musique_the_references_score_full_marks_and_an_empty_answer_none(folder):
    real = json.loads(helpers.public_data("musique/musique_train.json").read_text())
    as_flashrag = [{"question": r["question"], "golden_answers": [r["answer"], *r["answer_aliases"]]} for r in real]
    helpers.write_rows(folder / "flashrag/musique/train.jsonl", as_flashrag)
    passages = {f'"{one["title"]}"\n{one["paragraph_text"]}' for row in real for one in row["paragraphs"]}
    fixture.write_corpus(folder / "search_r1/wiki-18.jsonl.gz", sorted(passages))
    world, found = search_qa(), 0
    for row, original in zip(rows_of("musique"), real, strict=True):
        assert {act(world, f"<answer>{answer}</answer>", row).reward for answer in row["golden_answers"]} == {1}
        assert act(world, "<answer></answer>", row).reward == 0
        hop = original["question_decomposition"][0]
        support = original["paragraphs"][hop["paragraph_support_idx"]]["paragraph_text"]
        found += support in act(world, f"<search>{hop['question']}</search>", row).text
    assert found >= 0.8 * len(real)


@pytest.mark.integration
def test_each_set_is_reported_by_its_name(folder):
    sets = "nq=benchmark:nq@test + twowiki=benchmark:2wiki@test"
    found = jaxpo.evaluate(model="tiny", data=sets, env="search_qa", reward="env", max_new_tokens=2, **{"env.turns": 1})
    assert found["nq/reward"] == found["twowiki/reward"] == found["reward"] == 0
