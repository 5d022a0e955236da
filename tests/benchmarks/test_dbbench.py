import collections
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxpo
from jaxpo import codec
from jaxpo.benchmarks import dbbench, mysql
from jaxpo.errors import Unavailable
from tests import helpers
from tests.benchmarks.fixtures import agentbench as fixture

FINISH = "Action: Answer\nFinal Answer: []"
BIRTHDAY = "UPDATE `Our Pets` SET `Age (years)` = '3' WHERE Name = 'Tom'"
SPLITS = ("train", "validation", "test")


def stored_hash(rows):
    """As the data holds it, worked out without MySQL."""
    short = sorted(hashlib.md5(",".join(row).encode()).hexdigest()[:5] for row in rows)
    return str([(hashlib.md5(",".join(short).encode()).hexdigest(),)])


AFTER = stored_hash([fixture.PETS[0], ["Tom", "cat", "3"], fixture.PETS[2]])
TASKS = [
    fixture.database_task("UPDATE", "Tom has had a birthday.", label=[BIRTHDAY], answer_md5=AFTER),
    fixture.database_task("UPDATE", "Tom is a year older.", sql={"query": BIRTHDAY}, answer_md5=""),
    fixture.database_task("other", "Which are dogs?", label=["Rex", "Bess"], sql={"query": "SELECT [Name] FROM Pets"}),
    fixture.age_question("Ann", 7),
]


@pytest.fixture(scope="module")
def world():
    pytest.importorskip("pymysql", reason="the extra dbbench is not installed")
    if not shutil.which("mysqld"):
        pytest.skip("mysqld is not on PATH")
    return dbbench.dbbench(seconds=1.0)


@pytest.fixture
def starts(world, tmp_path, monkeypatch):
    fixture.write_database_tasks(tmp_path, TASKS)
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    return [world.reset(row)[0] for row in dbbench.rows("test")]


def operate(world, state, sql):
    return world.step(state, f"Let me see.\nAction: Operation\n```sql\n{sql}\n```")


def expert_plays(world, state):
    while True:
        state, feedback = world.step(state, world.expert(state))
        if feedback.done:
            return state, feedback.reward


@pytest.mark.parametrize(
    ("answer", "expected", "is_right"),
    [
        ('["17"]', ["17.0"], True),
        ("[2.504]", ["2.5"], True),
        ("[2.52]", ["2.5"], False),
        ('["3729.7"]', ["3,729.7"], True),
        ('["45%"]', ["45"], True),
        ("[('b',), ('a',)]", ["a", "b"], True),
        ("[New York, 'Rome, Italy']", ["Rome, Italy", "New York"], True),
        ("Vienna", ["Vienna"], True),
        ('["vienna"]', ["Vienna"], False),
        ('["a"]', ["a", "b"], False),
        ("[1, 1]", ["1"], False),
        ("[None]", ["0.0"], True),
        *((blank, ["none"], False) for blank in ("", "[]", '[""]')),
        ("[__import__('os').getpid()]", [str(os.getpid())], False),
    ],
)
def test_answers_are_compared_as_agentbench_does(answer, expected, is_right):
    assert dbbench.matches(answer, expected) == is_right


def test_no_table_is_in_two_splits(tmp_path, monkeypatch):
    questions = [fixture.age_question(f"Hen {number}", number) for number in range(60)]
    reworded = [task | {"description": f"Tell me: {task['description']}"} for task in questions]
    fixture.write_database_tasks(tmp_path, questions[:5], [*questions[5:], *reworded, {"user_sqlite": True}])
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    hens = [collections.Counter(row["tables"][0]["rows"][0][0] for row in dbbench.rows(split)) for split in SPLITS]
    assert [set(own.values()) for own in hens] == [{2}, {2}, {1}] and sum(map(len, hens)) == 60


def test_what_is_missing_or_malformed_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    with pytest.raises(Unavailable, match=r"data/dbbench/db_out_new\.jsonl in .*dbbench-resplit"):
        dbbench.rows("train")
    fixture.write_database_tasks(tmp_path, [TASKS[0], {"description": "No table."}])
    with pytest.raises(jaxpo.InputError, match=r"Row 2 of .*standard\.jsonl .*'table'"):
        dbbench.rows("test")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="mysql-server=8"):
        mysql.server.__wrapped__()


@pytest.mark.integration
def test_the_expert_scores_and_an_empty_answer_does_not(world, starts):
    ends, rewards = zip(*(expert_plays(world, start) for start in starts), strict=True)
    assert rewards == (1, 1, 1, 1) and [len(end.results) for end in ends] == [1, 1, 2, 1]
    assert [world.step(start, FINISH)[1].reward for start in starts] == [0, 0, 0, 0]
    assert world.step(starts[0], "Action: Operation\nSELECT 1")[1].valid is False


@pytest.mark.integration
def test_a_step_leaves_the_old_state_as_it_was(world, starts):
    changed = operate(world, starts[0], BIRTHDAY)[0]
    dropped = operate(world, changed, "DROP TABLE `Our Pets`")[0]
    sent = codec.from_bytes(codec.to_bytes(changed))
    ask = "SELECT SUM(`Age (years)`) FROM `Our Pets`"
    assert [operate(world, state, ask)[1].text for state in (starts[0], sent)] == ["[(17.0,)]", "[(18.0,)]"]
    assert operate(world, dropped, "SHOW TABLES")[1].text == "[]"
    assert [world.step(state, FINISH)[1].reward for state in (starts[0], dropped, changed)] == [0, 0, 1]


@pytest.mark.integration
def test_sql_reaches_only_its_own_tables(world, starts, tmp_path):
    (tmp_path / "mine").write_text("private")
    operate(world, starts[1], "CREATE TABLE others (a TEXT)")
    refused = [
        f"SELECT 1 INTO OUTFILE '{tmp_path}/written'",
        f"LOAD DATA INFILE '{tmp_path}/mine' INTO TABLE `Our Pets`",
        f"LOAD DATA LOCAL INFILE '{tmp_path}/mine' INTO TABLE `Our Pets`",
        *("SELECT * FROM others", "SELECT * FROM mysql.user", "CREATE DATABASE more", "SET GLOBAL general_log = 1"),
        *("SELECT 1; SELECT 2", "XA START 'held'", ""),
    ]
    for sql in refused:
        state, feedback = operate(world, starts[0], sql)
        assert feedback.text.startswith("Error") and not feedback.valid and not state.statements, sql
    assert not (tmp_path / "written").exists()
    assert operate(world, starts[0], f"SELECT LOAD_FILE('{tmp_path}/mine')")[1].text == "[(None,)]"
    assert operate(world, starts[0], "SELECT @@skip_networking")[1].text == "[(1,)]"
    assert mysql.server().folder.stat().st_mode & 0o077 == 0
    locked = operate(world, starts[0], "SET PASSWORD = 'new'")[0]
    assert expert_plays(world, locked._replace(results=()))[1] == 1


@pytest.mark.integration
def test_long_statements_and_results_are_cut(world, starts):
    many = ", ".join(f"`Our Pets` t{number}" for number in range(25))
    assert "stopped after 1 seconds" in operate(world, starts[0], f"SELECT * FROM {many}")[1].text
    state, feedback = operate(world, starts[0], "DO SLEEP(100)")
    assert "stopped" in feedback.text and not state.statements
    text = operate(world, starts[0], "SELECT REPEAT('x', 500) FROM `Our Pets`")[1].text
    assert text == str([("x" * 500,)] * 3)[:800] + " [the rest is cut off]"


@pytest.mark.slow
def test_the_server_ends_when_its_run_is_killed(world):
    code = "from jaxpo.benchmarks import mysql; print(mysql.server().folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as run:
        folder = Path(run.stdout.readline().strip())
        command = Path("/proc", (folder / "pid").read_text().strip(), "cmdline")
        assert "mysqld" in command.read_text()
        os.killpg(run.pid, signal.SIGKILL)
    for _ in range(600):
        if not folder.exists() and not command.exists():
            return
        time.sleep(0.1)
    pytest.fail("the server or its folder is still there")


@pytest.mark.slow
def test_the_real_tasks(world, monkeypatch):
    path = helpers.public_data("agentbench/dbbench/standard.jsonl")
    monkeypatch.setenv("JAXPO_DATA", str(path.parents[2]))
    starts = {row["name"]: world.reset(row)[0] for row in dbbench.rows("test")}
    assert len(starts) == 300 and not any(world.step(start, FINISH)[1].reward for start in starts.values())
    assert [name for name, start in starts.items() if not expert_plays(world, start)[1]] == ["standard/226"]
    # Its stored hash is of the changed table with every row twice.
    changed = [(*row[:-1], "16") if row[0] == "Johnson" else row for row in starts["standard/226"].tables[0].rows]
    assert json.loads(path.read_text().split("\n")[225])["answer_md5"] == stored_hash(changed * 2)
    assert [len(dbbench.resplit_rows(split)) for split in SPLITS] == [197, 57, 46]


@pytest.mark.slow
def test_sft_imitates_the_expert(world, tmp_path, monkeypatch):
    fixture.write_fixture(tmp_path)
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    flags = {"steps": 2, "batch_size": 2, "eval_size": 2, "mesh": "data=1", "out": tmp_path / "run"}
    run = jaxpo.train("sft", model="tiny", data="benchmark:dbbench", env="dbbench", **flags)
    assert run.curve("eval/loss")[2] < run.curve("eval/loss")[0]
