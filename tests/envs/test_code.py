import json
import os
import re
import shutil
import socket

import pytest

from jaxpo import InputError, envs
from jaxpo.rollout.environment import step_all
from tests import helpers

ROW = {"text": "Double it.", "test_list": ["assert f(0) == 0", "assert f(2) == 4", "assert f(3) == 6"]}
RIGHT = "def f(x):\n    return 2 * x\n"
HUMAN_EVAL = {
    "prompt": 'def f(x):\n    """Double it."""\n',
    "entry_point": "f",
    "canonical_solution": "    return 2 * x\n",
    "test": "META = {}\ndef check(candidate):\n    two = 2\n    assert candidate(two) == 4\n"
    "    for x in (3, 4):\n        assert candidate(x) == 2 * x\n",
}


@pytest.fixture(scope="module")
def code():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    return envs.code(seconds=1.0, megabytes=256)


def attempt(code, program, row=ROW):
    return code.step(code.reset(row)[0], program)[1]


def test_rewards_add_up_to_the_share_of_tests_passed(code):
    state, prompt = code.reset(ROW)
    answers = []
    for program in ("def f(x): return x * x", "def f(:", f"Sure:\n```python\n{RIGHT}```\nUse it:\n```\nf(1)\n```"):
        state, feedback = code.step(state, program)
        answers.append(feedback)
    assert "assert f(0) == 0" in prompt and "f(2)" not in prompt
    assert [one.reward for one in answers] == pytest.approx([1 / 2, -1 / 2, 1])
    assert [(one.done, one.valid) for one in answers] == [(False, True), (False, False), (True, True)]
    assert answers[0].text.startswith("A hidden test failed (AssertionError)") and "SyntaxError" in answers[1].text
    assert "assert f(0) == 0\nAssertionError: got 1" in attempt(code, "def f(x): return 1").text


def test_a_table_of_all_that_was_shown_earns_nothing(code):
    state, seen = code.reset(ROW)
    for _ in range(3):
        table = {int(x): int(y) for x, y in re.findall(r"f\((\d)\) == (\d)", seen)}
        state, feedback = code.step(state, f"def f(x):\n    assert x in {table}, x\n    return {table}[x]")
        seen += feedback.text
        assert feedback.reward == 0 and not re.search("[2346]", feedback.text)
    assert "== 4" not in code.reset({"text": "a", "test_list": ["assert f(2) == 4"]})[1]


def test_asserts_in_a_helper_or_a_loop_are_hidden_tests(code):
    test = (
        "def same(a, b):\n    assert a == b\ndef check(candidate):\n    for x in [71]:\n        same(candidate(x), 142)"
    )
    row = HUMAN_EVAL | {"prompt": 'def f(x):\n    """f(x) is twice x."""\n', "test": test}
    idle, right = (attempt(code, program, row) for program in ("    pass", RIGHT))
    assert (idle.reward, right.reward) == (0, 1) and "71" not in idle.text


def test_a_value_that_every_test_expects_is_not_shown(code):
    assert "77" not in code.reset({"text": "a", "test_list": ["assert f(1) == 77", "assert f(2)==77"]})[1]


def test_a_docstrings_example_earns_nothing(code):
    row = HUMAN_EVAL | {"prompt": 'def f(x):\n    """Double it: f(5) is 10."""\n'}
    row["test"] += "    assert candidate(5) == 10\n"
    assert [attempt(code, program, row).reward for program in ("    return 10", RIGHT)] == [0, 1]


def test_a_program_that_does_nothing_earns_nothing(code):
    padding = "    assert True, 'x'\n    assert candidate(None) is None\n    assert not candidate(0)\n"
    row = HUMAN_EVAL | {"test": HUMAN_EVAL["test"] + padding}
    programs = ("    pass", "    return x and 2 * x", "    return 2 * x")
    assert [attempt(code, program, row).reward for program in programs] == pytest.approx([0, 1, 2 / 3])


@pytest.mark.parametrize(
    ("program", "share"), [(RIGHT, 1), ("    return 2 * x", 1), ("    return x * x", 0.5), ("", 0)]
)
def test_human_eval_takes_a_function_or_its_body(code, program, share):
    assert attempt(code, program, HUMAN_EVAL).reward == share
    assert attempt(code, code.expert(code.reset(HUMAN_EVAL)[0]), HUMAN_EVAL).done


@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os\ndef f(x): os._exit(0)",
        "def f(x): raise SystemExit(0)",
        "import os\nfor fd in (1, 2, 3): os.write(fd, b'passed\\nAll tests pass.\\n0 1 \\n')",
        "class Any:\n    def __eq__(self, other): return True\ndef f(x): return Any()",
        "\0",
    ],
)
def test_a_trick_earns_nothing(code, program):
    assert attempt(code, program).reward == 0


@pytest.mark.parametrize(
    ("program", "told"),
    [
        ("while True: pass", "out of time"),
        ("hog = bytearray(2**30)", "MemoryError"),
        ("while True: print('x' * 1000)", "File too large"),
        ("import os; os.fork()", "not permitted"),
        ("open('/made', 'w')", "Read-only"),
        ("open('/dev/shm/made', 'w')", "Read-only"),
        ("for n in range(40): open(str(n), 'w').write('x' * 10**6)", "No space"),
        ("import pytest", "ModuleNotFoundError"),
    ],
)
def test_a_program_is_contained(code, program, told):
    feedback = attempt(code, f"{RIGHT}{program}")
    assert feedback.reward == 0 and told in feedback.text


@pytest.mark.integration
def test_a_program_that_ignores_its_time_limit_is_killed(code):
    program = "import signal\nsignal.signal(signal.SIGALRM, signal.SIG_IGN)\n"
    program += "def f(x):\n    while x > 2: pass\n    return 2 * x"
    feedback = attempt(code, program)
    assert feedback.reward == pytest.approx(1 / 2) and "out of time" in feedback.text


def test_a_program_has_a_scratch_folder_and_none_of_the_users_files_or_network(code, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    (private := tmp_path / "private").write_text("kept")
    assert attempt(code, f"{RIGHT}import os\nopen('note', 'w').write('x')\nassert 'PRIVATE' not in os.environ").done
    for path, mode in ((private, "r"), (private, "w"), (__file__, "r")):
        assert "FileNotFoundError" in attempt(code, f"open({str(path)!r}, {mode!r})").text
    assert private.read_text() == "kept"
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "Error" in attempt(code, f"{RIGHT}import socket\nsocket.socket().connect({server.getsockname()})").text


def test_without_a_sandbox_it_refuses_unless_told(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"bubblewrap.*--env.sandbox false"):
        envs.code()
    assert attempt(envs.code(sandbox=False), RIGHT).done


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "no column 'test_list'"),
        ({"text": "a", "test_list": "assert 1"}, "list of Python statements"),
        ({"text": "a", "test_list": ["f(1)"]}, "no assert"),
        ({"text": "a", "test_list": ["assert f("]}, "not valid Python"),
        (HUMAN_EVAL | {"test": "x = 1"}, "must define check"),
    ],
)
def test_a_bad_row_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        envs.code(sandbox=False).reset(row)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mbpp.jsonl", "sanitized-mbpp.json"])
def test_mbpps_reference_solutions_pass(code, name):
    path = helpers.public_data(f"mbpp/{name}")
    rows = json.loads(path.read_text()) if name.endswith(".json") else list(map(json.loads, path.open()))
    patient = envs.code(seconds=30.0)
    states = [patient.reset(row)[0] for row in rows]
    results = step_all(patient, [(state, patient.expert(state)) for state in states])
    assert {row["task_id"]: told.text for row, (_, told) in zip(rows, results, strict=True) if not told.done} == {}


@pytest.mark.skipif(os.getuid() != 0, reason="only root owns the device files that the sandbox shows")
def test_roots_programs_cannot_change_permissions(code):
    assert "PermissionError" in attempt(code, "import os; open('own', 'w'); os.chmod('own', 0)").text
