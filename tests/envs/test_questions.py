import contextlib
import dataclasses
import json
import sqlite3

import pytest

import jaxpo
from jaxpo import InputError, envs
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.envs.answers import matches
from jaxpo.methods.slots.offline import demonstrations
from tests import helpers

PASSAGES = [
    {"title": "Tay", "text": "The Tay is the longest river in Scotland."},
    {"title": "Nevis", "text": "Ben Nevis is the highest mountain in Scotland."},
    {"contents": "Bread is made of flour."},
]
QUESTION = {"question": "Which river?", "answer": "the Tay", "answer_aliases": ["River Tay"]}


def act(environment, action, row=QUESTION):
    return environment.step(environment.reset(row)[0], action)[1]


@pytest.mark.parametrize(
    ("given", "answer", "is_right"),
    [("The  TAY.", "tay", True), ("1,200", "1200.0", True), ("1.5", "15", False), ("-3", "3", False), ("", "A", False)],
)
def test_short_answers_match_by_meaning(given, answer, is_right):
    assert matches(given, [answer]) == is_right


@pytest.mark.parametrize("is_shared", [False, True])
def test_search_ranks_passages_and_grades_the_answer(tmp_path, is_shared):
    search = envs.search(corpus=str(helpers.write_rows(tmp_path / "c.jsonl", PASSAGES)) if is_shared else None)
    row = QUESTION if is_shared else QUESTION | {"paragraphs": PASSAGES}
    found = act(search, "Let me see. <search>highest in Scotland</search>", row).text
    assert [line.partition(":")[0] for line in found.splitlines()] == ["Nevis", "Tay"]
    for nothing in ("zebra", "", "?!"):
        assert act(search, f"<search>{nothing}</search>", row).text == "Nothing was found."
    answers = [act(search, action, row) for action in ("<answer>river Tay</answer>", "<answer>Dee</answer>", "Tay")]
    assert [(one.reward, one.done, one.valid) for one in answers] == [
        (1, True, True),
        (0, True, True),
        (0, False, False),
    ]


def test_search_names_what_is_missing(tmp_path):
    with pytest.raises(InputError, match=r"no column 'paragraphs'.*--env.corpus"):
        envs.search().reset(QUESTION)
    with pytest.raises(InputError, match="line 1: a passage needs text"):
        envs.search(corpus=str(helpers.write_rows(tmp_path / "c.jsonl", [{"body": "a"}])))


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "my rivers?.db")) as connection:
        connection.executescript("CREATE TABLE river (name, km); INSERT INTO river VALUES ('Tay', 188), ('Dee', 140);")
    return path


def test_sql_shows_results_and_grades_an_answer_or_a_query(database):
    sql = envs.sql(database=str(database), rows=1)
    assert "CREATE TABLE river (name, km)" in sql.reset(QUESTION)[1]
    assert act(sql, "<sql>SELECT * FROM river</sql>").text == "Tay | 188\n(2 rows)"
    assert act(sql, "<answer>Tay</answer>").reward == 1
    for reference, reward in (("SELECT name FROM river", 1), ("SELECT name FROM river ORDER BY km DESC", 0)):
        answer = act(sql, "<answer>SELECT name FROM river ORDER BY km</answer>", {"question": "?", "query": reference})
        assert (answer.reward, answer.done) == (reward, True)


@pytest.mark.parametrize(
    ("query", "told"),
    [
        ("DELETE FROM river", "not authorized"),
        ("ATTACH 'other.db' AS other", "not authorized"),
        ("VACUUM INTO 'other.db'", "authoriz"),
        ("SELECT 1; DROP TABLE river", "one statement"),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n", "0.2 seconds"),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n", "larger than"),
        ("SELECT zeroblob(1000000000)", "too big"),
        ("SELECT \0", "null"),
    ],
)
def test_a_harmful_query_is_only_feedback(database, monkeypatch, query, told):
    monkeypatch.chdir(database.parent)
    before = database.read_bytes()
    feedback = act(envs.sql(database=str(database), seconds=0.2), f"<sql>{query}</sql>")
    assert told in feedback.text and not feedback.valid
    assert database.read_bytes() == before and list(database.parent.iterdir()) == [database]


def test_sql_names_a_bad_file_or_reference(database, tmp_path):
    (text := tmp_path / "text.db").write_text("not a database, " * 100)
    for path, message in ((None, "needs an SQLite file"), ("none.db", "no such file"), (text, "cannot be read")):
        with pytest.raises(InputError, match=message):
            envs.sql(database=path)
    with pytest.raises(InputError, match="column 'query' fails: no such table"):
        envs.sql(database=str(database)).reset({"question": "?", "query": "SELECT * FROM lake"})


def divide(a: float, b: float) -> float:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def call(key="arguments", name="divide", **arguments):
    return json.dumps({"name": name, key: arguments})


@pytest.mark.parametrize(
    ("action", "told"),
    [
        (f"So {{x}}. <tool_call>{call(a=1, b=4)}</tool_call><tool_call>{call(a=6, b=3)}</tool_call>", "0.25\n2.0"),
        (call("parameters", a=1, b=2), "0.5"),
        (call(a=1, b=0), "Error: ZeroDivisionError"),
        (call(name="add"), "Error: there is no tool add"),
        ('<tool_call>{"name": "divide", ', "Error: a call is"),
    ],
)
def test_tools_are_called_and_their_errors_shown(action, told):
    feedback = act(envs.tools(divide), action, {"prompt": "1/4?"})
    assert feedback.text.startswith(told) and not feedback.done


def test_an_answer_without_a_call_ends_the_episode_and_a_tool_needs_a_description():
    assert act(envs.tools(divide), 'It is {"value": 0.25}.', {"prompt": "1/4?"}).done
    assert envs.tools(divide).tools[0]["function"]["parameters"]["required"] == ["a", "b"]
    with pytest.raises(InputError, match="The tool call cannot be described"):
        envs.tools(call)


def test_tools_and_their_results_go_through_the_chat_template(tmp_path, rows_file):
    ByteTokenizer().save(tmp_path)
    (tmp_path / "jaxpo_tokenizer.json").unlink()
    listing = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(listing + ByteTokenizer._TEMPLATE)

    def scripted():
        calculator = envs.tools(divide, turns=2)
        return dataclasses.replace(calculator, expert=lambda state: call(a=1, b=4))

    ctx = helpers.setup(jaxpo.methods.sft(), rows_file, env=scripted, tokenizer=tmp_path)
    [episode] = demonstrations(ctx.data[:1], ctx)
    text = f"[divide]<|user|>1+2=<|end|><|assistant|>{call(a=1, b=4)}<|end|><|tool|>0.25<|end|><|assistant|>"
    assert episode.turns[1].context == ByteTokenizer().encode(text, start=True)
