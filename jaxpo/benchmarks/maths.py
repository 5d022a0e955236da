"""Competition maths and GSM8K, in the files of Qwen2.5-Math's evaluation, which most papers' own are copies of."""

import functools
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from jaxpo import InputError, rewards
from jaxpo.benchmarks.files import downloaded, is_in_split
from jaxpo.data import Row, read_rows, reply
from jaxpo.errors import missing_extra, require
from jaxpo.usercode import Function

Split = Literal["train", "validation", "test"]

_REQUEST = r"Work through the problem step by step, and end with the answer inside \boxed{}."
_FROM_QWEN = "Download evaluation/data/{} from github.com/QwenLM/Qwen2.5-Math."
_FROM_THE_HUB = "Download {} from the Hugging Face data set {}."
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]+)")  # as in two of MATH's solutions
_EXPONENT = re.compile(r"(?<=\d)[eE]\+?(-?\d+)\b")
_LAYOUT = re.compile(r"\$|\\(?:left|right)(?![a-z])|\\[,;!: ]|\\(?:text\w*|math(?:rm|bf)|mbox)\b|\s")


def math(split: Split) -> Iterator[Row]:
    """MATH (arXiv 2103.03874). It has no validation set, so a twentieth of its training problems are held out."""
    file = f"math/{'test' if split == 'test' else 'train'}.jsonl"
    rows = _read(downloaded(file, _FROM_QWEN.format(file)))
    return (row for row in rows if is_in_split(row["prompt"], split))


def _test_set(folder: str, how: str | None = None) -> Callable[..., Iterator[Row]]:
    def rows(split: Literal["test"]) -> Iterator[Row]:
        file = f"{folder}/test.jsonl"
        return _read(downloaded(file, how or _FROM_QWEN.format(file)))

    return rows


def _read(path: Path) -> Iterator[Row]:
    for number, row in enumerate(read_rows(path), 1):
        problem, solution = row.get("problem") or row.get("question"), row.get("solution")
        has_answer = any(row.get(name) is not None for name in ("answer", "final_answer", "solution"))
        require(
            isinstance(problem, str) and has_answer,
            f"{path}, row {number}: it needs a problem, and an answer or a solution. It has {', '.join(row)}.",
        )
        if isinstance(solution, list):
            solution = solution[0]
        if answer := _answer_of(row, solution):  # two of MATH's solutions end in an empty box
            tolerance = {"tolerance": float(row["error"])} if row.get("error") else {}
            yield _row(str(problem), answer, solution) | tolerance


def _answer_of(row: Row, solution: str | None) -> str:
    answer = row["final_answer"][0] if "final_answer" in row else row.get("answer")
    if answer is None:
        found = rewards.boxes(_BARE_BOX.sub(r"\\boxed{\1}", solution or ""))
        return found[-1] if found else ""
    return re.sub(r"(?<!\\)\$", "", str(answer)).strip().removesuffix(".")  # as in OlympiadBench's $1$,$2$.


def _row(problem: str, answer: str, solution: str | None = None) -> dict[str, str | float]:
    return {"prompt": f"{problem.strip()}\n\n{_REQUEST}\n", "answer": answer, "completion": solution or _stated(answer)}


def _stated(answer: str) -> str:
    return rf"The answer is \boxed{{{answer}}}."


def gsm8k(split: Split) -> Iterator[Row]:
    """GSM8K (arXiv 2110.14168), with its solutions rid of the calculator's notes, and ending in a box."""
    name = f"{'test' if split == 'test' else 'train'}.jsonl"
    how = f"Download grade_school_math/data/{name} from github.com/openai/grade-school-math."
    path = downloaded(f"gsm8k/{name}", how)
    for number, row in enumerate(read_rows(path), 1):
        is_whole = "question" in row and "####" in str(row.get("answer"))
        require(is_whole, f"{path}, row {number}: it needs a question, and an answer that ends in #### NUMBER.")
        steps, _, result = row["answer"].rpartition("####")
        answer, steps = result.strip().replace(",", ""), re.sub(r"<<.*?>>", "", steps).strip()
        if is_in_split(row["question"], split):
            yield _row(row["question"], answer, f"{steps}\n{_stated(answer)}")


def dapo_math(split: Literal["train", "validation"]) -> Iterator[Row]:
    """DAPO-Math-17k (arXiv 2503.14476), whose file repeats each problem a hundred times. Here each comes once."""
    how = _FROM_THE_HUB.format("data/dapo-math-17k.parquet", "BytedTsinghua-SIA/DAPO-Math-17k")
    path = downloaded("dapo_math/dapo-math-17k.parquet", how)
    for prompt, answer in _distinct_prompts(path).items():
        # The first paragraph and the last ask for another form of answer.
        problem = prompt.strip().partition("\n\n")[2].rpartition("\n\n")[0]
        require(problem, f"{path}: a prompt lacks the instructions around its problem: {prompt[:60]!r}.")
        if is_in_split(problem, split):
            yield _row(problem, answer)


def _distinct_prompts(path: Path) -> dict[str, str]:
    """In Arrow, since making its 1.8 million rows into dicts takes minutes."""
    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet

    answers: dict[str, str] = {}
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(16_384, columns=["prompt", "reward_model"]):
            prompts = pyarrow.compute.list_element(batch["prompt"], 0).field("content").to_pylist()
            answers.update(zip(prompts, batch["reward_model"].field("ground_truth").to_pylist(), strict=True))
    except (pyarrow.ArrowException, KeyError, OSError) as error:
        raise InputError(f"{path} is not DAPO-Math-17k's Parquet file, or is unfinished: {error}") from error
    return answers


def boxed(completion: str, answer: str, tolerance: float | None = None) -> float:
    r"""1 if the reply's last `\boxed{}` holds the answer: as text, as mathematics, or within the row's `tolerance`."""
    if not _has_math_verify():
        raise missing_extra("The reward boxed", "math")
    if not (found := rewards.boxes(reply(completion))):
        return 0.0
    given, expected = (_EXPONENT.sub(r"\\times 10^{\1}", str(text)) for text in (found[-1], answer))
    if _bare(given) == _bare(expected) or (tolerance and _is_within(given, expected, tolerance)):
        return 1.0
    try:
        return rewards.math_verify(rf"\boxed{{{given}}}", expected)
    except InputError:  # a few references are sentences, which only their own text matches
        return 0.0


@functools.cache
def _has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def _bare(text: str) -> str:
    """Without what only changes how it is set."""
    text = re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub("", text)).removesuffix(".")
    return re.sub(r"\A\{([^{}]*)\}\Z", r"\1", text)


def _is_within(given: str, expected: str, tolerance: float) -> bool:
    try:
        return abs(float(_bare(given)) - float(_bare(expected))) <= tolerance * (1 + 1e-9)
    except ValueError:
        return False


SETS: dict[str, Callable[..., Iterable[Row]]] = {
    "math": math,
    "math500": _test_set("math500", _FROM_THE_HUB.format("test.jsonl", "HuggingFaceH4/MATH-500")),
    "aime24": _test_set("aime24"),
    "aime25": _test_set("aime25", _FROM_THE_HUB.format("test.jsonl", "math-ai/aime25")),
    "amc23": _test_set("amc23"),
    "minerva": _test_set("minerva_math"),
    "olympiadbench": _test_set("olympiadbench"),
    "gsm8k": gsm8k,
    "dapo_math": dapo_math,
}
REWARDS: dict[str, Function] = {"boxed": boxed}
