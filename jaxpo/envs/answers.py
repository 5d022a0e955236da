"""What the question-answering environments share: tagged actions, and how a short answer is matched."""

import re
import string
from collections.abc import Sequence

from jaxpo.data import rows
from jaxpo.data.sources import Row
from jaxpo.errors import require

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def tagged(action: str, *names: str) -> tuple[str | None, str]:
    """The name and the content of the first such tag, or None."""
    match = re.search(rf"<({'|'.join(names)})>(.*?)</\1>", action, re.DOTALL)
    return (match[1], match[2].strip()) if match else (None, "")


def question_of(row: Row, environment: str) -> str:
    question = rows.column(row, "prompt" if "prompt" in row and "question" not in row else "question", environment)
    require(isinstance(question, str) and question, "the question must be text.")
    return str(question)


def accepted_answers(row: Row, environment: str) -> tuple[str, ...]:
    answer = rows.column(row, "answer", environment)
    answers = [*(answer if isinstance(answer, list) else [answer]), *(row.get("answer_aliases") or ())]
    require(
        answers and all(isinstance(one, str | int | float) for one in answers), "an answer must be text or a number."
    )
    return tuple(map(str, answers))


def matches(given: str, answers: Sequence[str]) -> bool:
    """Numbers by value, and text as SQuAD does: without case, punctuation or articles."""
    return _normal(given) in map(_normal, answers)


def _normal(text: str) -> float | str:
    if re.fullmatch(r"-?\d+(\.\d+)?", number := text.strip().replace(",", "").removesuffix(".")):
        return float(number)
    words = text.lower().translate(_NO_PUNCTUATION).split()
    return " ".join(word for word in words if word not in ("a", "an", "the")) or text.strip().lower()
