import concurrent.futures
import json
import re

import pytest

from jaxpo import InputError, rewards
from tests import helpers

DRESSED = [
    r"18 \text{ km/h}",
    r"\mathbf{18}",
    "{18}",
    r"\displaystyle 18",
    r"18~\text{kg}",
    r"18^\circ\text{C}",
    "18°F",
]
DRESSED += [r"18 \quad \text{ T-shirts}", "₹18", r"\text{18 eggs}", "9 + 9 = 18"]
NOT_ONE_NUMBER = [
    "4ab",
    r"\boxed{1} or \boxed{2}",
    r"2\sqrt{2}",
    r"3\pi",
    "x^2",
    "2x",
    "(1, 2)",
    "25 and 49",
    "5 million",
    "3:45",
    "2^{10}",
    "1 1/2",
]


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
        (r"\frac{3}{4}", r"\frac{1}{4}", 0),
        (r"So $\boxed{\dfrac{2}{8}}$ of 3 cakes", r"$\frac{1}{4}$", 1),
        (r"\sqrt{2}", "2", 0),
        ("3^2", "2", 0),
        (r"1\frac{1}{2}", "0.5", 0),
        (r"\boxed{3, 5}", "5", 0),
        ("36", r"\$36", 1),
        ("90 degrees", r"90^\circ", 1),
        ("18", ["18 dollars"], 1),
        ("<think>It is 7.</think>I do not know.", "7", 0),
        ("<think>It is 7", "7", 0),
        ("<think>8?</think><answer>7</answer>", "7", 1),
        ("<answer>8</answer><answer>7</answer>", "7", 0),
        *((rf"\boxed{{{text}}}", "18", 1) for text in DRESSED),
        (r"Put it in \boxed{}. It is __18__", "So 9 + 9. The answer is: 18", 1),
        (r"\boxed{x>=4}", "4", 0),
        (r"\boxed{4ab}", "4", 0),
        ("\u201318", "18", 0),
        ("no idea", "0", 0),
        ("", "0", 0),
        pytest.param("9" * 5000, "9", 0, id="huge"),
    ],
)
def test_final_number(completion, answer, expected):
    assert rewards.final_number(completion, answer) == expected


@pytest.mark.parametrize("answer", ["Paris", None, float("nan"), float("inf"), True, ["1", "2"], *NOT_ONE_NUMBER])
def test_an_answer_that_is_not_one_number_is_an_error_and_not_a_zero(answer):
    with pytest.raises(InputError, match="column 'answer'"):
        rewards.final_number("1", answer)


def test_exact_match():
    assert rewards.exact_match(" 42\n", 42) == rewards.exact_match("Yes", "yes", ignore_case=True) == 1
    assert rewards.exact_match("7", "007") == rewards.exact_match("Yes", "yes") == 0


def test_format_matches_the_whole_completion():
    assert rewards.format("<think>a\nb</think>\n<answer>c</answer>\n") == rewards.format("12", pattern=r"\d+") == 1
    assert rewards.format("so <think>a</think><answer>c</answer>") == rewards.format("12.", pattern=r"\d+") == 0


def test_format_takes_each_of_its_tags_once():
    assert rewards.format("<think>a</think><answer>1</answer><answer>2</answer>") == 0
    assert rewards.format("<think>a</think>b<think>c</think><answer>1</answer>") == 0
    r1 = r"^<think>([^<]*(?:<(?!/?think>)[^<]*)*)<\/think>\s*<answer>([\s\S]*?)<\/answer>$"
    assert [rewards.format("<think>a</think>" + "<answer>1</answer>" * n, pattern=r1) for n in (1, 2)] == [1, 0]
    assert rewards.format("<step>a</step><step>b</step>", pattern="(<step>.*?</step>)+") == 1


@pytest.mark.parametrize("reward", [rewards.final_number, pytest.param(rewards.math_verify, marks=pytest.mark.slow)])
def test_no_altered_answer_of_a_public_maths_set_is_accepted(reward):
    judged, missed, accepted = 0, [], []
    for line in helpers.public_data("olympiadbench/test.jsonl").open():
        answer = json.loads(line)["final_answer"]
        try:
            is_right = reward(rf"\boxed{{{answer[0].replace('$', '').rstrip('.')}}}", answer)
        except InputError:
            continue
        judged, missed = judged + 1, missed + answer * (not is_right)
        for digit in re.finditer(r"\d", text := answer[0].replace("$", "")):
            wrong = f"{text[: digit.start()]}{int(digit[0]) % 9 + 1}{text[digit.end() :]}"
            accepted += [(text, wrong)] * any(reward(own, answer) for own in (f"${wrong}$", rf"\boxed{{{wrong}}}"))
    print(f"{judged} references judged")
    assert judged > 400 and missed == accepted == []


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
        (r"\boxed{2}", r"\boxed{1} and \boxed{2}", 0),
        (r"\boxed{1, 2}", r"\boxed{1} and \boxed{2}", 1),
        *((f"<answer>{text}</answer>", 14, 1) for text in ("Answer: 14", "14.", "**14**", "14 dollars", "$14$")),
        (r"\boxed{0.3}", 0.1 + 0.2, 1),
        (r"\boxed{10000}", r"10\,000", 1),
        (r"\boxed{36}", r"\$36", 1),
        ("<answer>14</answer>", 14, 1),
        (r"<think>x</think><answer>\frac{1}{2}</answer>", "0.5", 1),
        (r"\boxed{49}", "25 and 49", 0),
        (r"\boxed{25, 49}", "25 and 49", 1),
        (r"\boxed{0.0000004}", "0.0000001", 0),
        (r"\boxed{0.0000004}", "10^{-7}", 0),
        (r"\boxed{0.0000001}", 1e-7, 1),
        (r"\boxed{1.0000004}", "1.0000001", 0),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{Paris}", "Paris", 1),
        (r"\boxed{Pairs}", "Paris", 0),
        (r"<think>\boxed{5}</think>No idea.", "5", 0),
        ("len('abc')", 3, 0),
    ],
)
def test_math_verify(completion, answer, expected):
    pytest.importorskip("math_verify")
    assert rewards.math_verify(completion, answer) == expected


@pytest.mark.parametrize("answer", ["5 to 7", "1 2", "about half of 8", r"5\text{ million}"])
def test_math_verify_refuses_what_it_would_read_in_part(answer):
    pytest.importorskip("math_verify")
    with pytest.raises(InputError, match="cannot read all"):
        rewards.math_verify("7", answer)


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
