import concurrent.futures

import pytest

from jaxpo import InputError, rewards


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("She sold 48 + 24 = 72 clips.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("72 clips, or perhaps 73", "#### 72", 0),
        ("It costs $1,234.50.", 1234.5, 1),
        ("1000", "1,000", 1),
        ("1,2,3", "3", 1),
        ("12,3456", "3456", 1),
        ("The change is -$5", "-5", 1),
        ("\u22125", -5, 1),
        ("10-5", "5", 1),
        ("-5", "5", 0),
        ("3/4", "0.75", 1),
        ("about .5", "1/2", 1),
        ("Done.5", "5", 1),
        ("0.00001", 1e-5, 1),
        ("7.0", 7, 1),
        ("9007199254740993", "9007199254740992", 0),
        ("no idea", "0", 0),
        ("", "0", 0),
        pytest.param("9" * 5000, "9", 0, id="huge"),
    ],
)
def test_final_number(completion, answer, expected):
    assert rewards.final_number(completion, answer) == expected


@pytest.mark.parametrize("answer", ["Paris", None, float("nan"), float("inf"), True, ["1"]])
def test_an_answer_without_a_number_is_an_error_and_not_a_zero(answer):
    with pytest.raises(InputError, match="column 'answer'"):
        rewards.final_number("1", answer)


def test_exact_match():
    assert rewards.exact_match(" 42\n", 42) == rewards.exact_match("Yes", "yes", ignore_case=True) == 1
    assert rewards.exact_match("7", "007") == rewards.exact_match("Yes", "yes") == 0


def test_format_matches_the_whole_completion():
    assert rewards.format("<think>a\nb</think>\n<answer>c</answer>\n") == rewards.format("12", pattern=r"\d+") == 1
    assert rewards.format("so <think>a</think><answer>c</answer>") == rewards.format("12.", pattern=r"\d+") == 0


def test_brevity():
    assert [rewards.brevity([0] * n, tokens=4) for n in (1, 4, 9)] == [0.75, 0, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So $\boxed{\frac{2}{4}}$", r"\frac{1}{2}", 1),
        (r"$\boxed{2\sqrt{2}}$", r"\sqrt{8}", 1),
        (r"$\boxed{2}$", r"2\sqrt{2}", 0),
        ("The answer is 1,000", "Work: 5 * 200\n#### 1000", 1),
        ("It is 12", "The answer is 12", 1),
        ("2+3", 5, 1),
        ("len('abc')", 3, 0),
    ],
)
def test_math_verify(completion, answer, expected):
    pytest.importorskip("math_verify")
    assert rewards.math_verify(completion, answer) == expected


def test_math_verify_scores_from_a_worker_thread():
    pytest.importorskip("math_verify")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards.math_verify, r"$\boxed{0.25}$", "1/4").result() == 1


@pytest.mark.parametrize("reward", [rewards.final_number, rewards.exact_match, rewards.math_verify])
def test_no_reward_runs_a_completion_as_code(reward, tmp_path):
    pytest.importorskip("math_verify")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert [reward(text, "987654") for text in (code, f"${code}$", rf"\boxed{{{code}}}")] == [0, 0, 0]
    assert not (tmp_path / "ran").exists()
