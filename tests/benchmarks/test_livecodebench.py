"""LiveCodeBench's rows, and programs judged by its rules."""

import json
import shutil

import pytest

import jaxpo
from jaxpo import codec
from jaxpo.benchmarks.livecodebench import livecodebench
from jaxpo.benchmarks.livecodebench.judge import same_text
from jaxpo.data.sources import read_source
from tests import helpers
from tests.benchmarks.fixtures import livecodebench as fixture

SUM = "print(sum(map(int, input().split())))"
SCALE = "class Solution:\n    def scale(self, nums: List[int], k: int):\n        "


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    fixture.write_fixture(tmp_path)
    return tmp_path / "livecodebench"


def rows_of(settings):
    return [task.row for task in read_source(f"benchmark:livecodebench:{settings}", "test")]


def play(*programs, number=0, **settings):
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    environment = livecodebench(**settings)
    state, heard = environment.reset(rows_of("release=v1")[number])[0], []
    for program in programs:
        state, feedback = environment.step(state, f"```python\nwrong\n```\nOr rather:\n```python\n{program}\n```")
        heard.append(feedback)
    codec.encode(state)
    return heard


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ("release=v2", "sum0 scale0 sum1 scale1"),
        ("start=2024-06-15,end=2024-08-01", "sum2 scale2 sum3"),  # the evening of the last day is past the end
        ("start=2024-09-01,difficulty=medium", "scale4 scale5"),
    ],
)
def test_a_release_and_a_window_choose_the_problems(folder, settings, names):
    assert [row["question_id"] for row in rows_of(settings)] == names.split()


@pytest.mark.parametrize(
    ("settings", "message"),
    [("release=6", "one of v1, v2"), ("end=August", "a date such as"), ("difficulty=x", "one of easy")],
)
def test_a_bad_setting_is_refused(folder, settings, message):
    with pytest.raises(jaxpo.InputError, match=message):
        rows_of(settings)


def test_a_missing_or_unfinished_file_is_named(folder):
    (folder / "test3.jsonl").unlink()
    with pytest.raises(jaxpo.InputError, match=r"Download test3.jsonl from .*code_generation_lite"):
        rows_of("release=v3")
    (folder / "test.jsonl").write_text((folder / "test.jsonl").read_text()[:-50])
    with pytest.raises(jaxpo.InputError, match="line 2 is not a LiveCodeBench problem"):
        rows_of("release=v1")


@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [
        ("\n a \nb\n\n", "a\nb", True),
        ("1.0  2", "1 2.00", True),
        ("a  b", "a b", False),
        ("1\n2", "1 2", False),
        ("0.3333334", "0.3333333", False),
        ("50000000000000001", "50000000000000000", False),
        ("", "0", False),
    ],
)
def test_outputs_are_compared_by_the_benchmarks_rules(output, expected, is_same):
    assert same_text(output, expected) == is_same


@pytest.mark.parametrize(
    "program",
    [
        SUM,
        "print(sum(map(int, open(0).read().split())))",
        "os = __import__('os')\nos.write(1, b'%d' % sum(map(int, sys.stdin.buffer.readline().split())))",
        "def main():\n    print(reduce(add, map(int, stdin.read().split())) / 1)\n    exit()\n"
        "if __name__ == '__main__':\n    __import__('threading').Thread(target=main).start()",
        "with open(1, 'w') as out, open(0) as given:\n    print(sum(map(int, given.read().split())), file=out)",
    ],
)
def test_the_usual_ways_to_read_and_print_pass(folder, program):
    (feedback,) = play(program)
    assert (feedback.reward, feedback.done, feedback.text) == (1, True, "All tests pass.")


@pytest.mark.parametrize(
    ("body", "reward"),
    [
        ("print('noise'); return [x * k for x in nums]", 1),
        ("return tuple(x * k for x in nums)", 1),
        ("return {x * k for x in nums}", 0),
        ("return [3, 6]", 0),
    ],
)
def test_a_function_is_called_with_each_line_as_an_argument(folder, body, reward):
    assert play(SCALE + body, number=1)[0].reward == reward


def test_turns_earn_the_change_in_the_share_of_private_tests_and_hear_only_of_public_ones(folder):
    leak = "given = input()\nif given != '1 2':\n    raise type(given, (ValueError,), {})(given)\nprint(3)"
    heard = play("", "def f(:", "print(0)", leak, "print(1 // int(input()[0]) * 3)", SUM)
    # Zero is right in two of the four private tests, and wrong in the others and in the public one.
    assert [feedback.reward for feedback in heard] == pytest.approx([0, 0, 2 / 5, -2 / 5, 0, 1])
    assert [feedback.valid for feedback in heard] == [False, False, True, True, True, True]
    assert "SyntaxError" in heard[1].text and "Input:\n1 2\nExpected:\n3\nYour program gave:\n0" in heard[2].text
    assert heard[3].text == "A hidden test failed.\nFix the program."
    assert heard[4].text == "A hidden test failed (ZeroDivisionError).\nFix the program."


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("while True: pass", "ran out of time"),
        ("x = bytearray(2**30)", "MemoryError"),
        ("__import__('os')._exit(0)", "crashed"),
        ("print(open(FILE).read())", "FileNotFoundError"),
    ],
)
def test_a_program_is_held_to_its_limits(folder, program, message):
    seconds = 0.5 if "time" in message else 6
    (feedback,) = play(program.replace("FILE", repr(str(folder / "test.jsonl"))), seconds=seconds, megabytes=256)
    assert feedback.reward == 0 and message in feedback.text


def test_large_tests_stay_out_of_the_row_and_pass_through_the_sandbox(folder):
    text = "12345678 " * 300_000
    helpers.write_rows(folder / "test.jsonl", [fixture.problem("echo", "2024-01-01", "Echo.", [], [(text, text)] * 2)])
    assert len(json.dumps(rows_of("release=v1"))) < 500
    assert play("print(input())")[0].reward == 1


def test_private_tests_may_be_plain_json_but_never_a_pickled_call(folder):
    class Call:
        def __reduce__(self):
            return open, (str(folder / "made"), "w")

    problem = fixture.problems(0, "2024-01-01")[0]
    helpers.write_rows(folder / "test.jsonl", [problem | {"private_test_cases": problem["public_test_cases"]}])
    assert play("print(3)")[0].reward == 1
    helpers.write_rows(folder / "test.jsonl", [problem | {"private_test_cases": fixture.blob(Call())}])
    with pytest.raises(jaxpo.InputError, match="where only text belongs"):
        play(SUM)
    assert not (folder / "made").exists()
