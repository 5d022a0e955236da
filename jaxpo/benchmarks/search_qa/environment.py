"""Search-R1's turns of searching and answering, and its exact match."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxpo import Environment, Feedback, data
from jaxpo.benchmarks import files
from jaxpo.benchmarks.search_qa.corpus import Corpus
from jaxpo.data import Row
from jaxpo.errors import Unavailable, require, require_at_least
from jaxpo.usercode import Function, load_function

_NAME = "--env search_qa"
_HOW = (
    "In each turn, reason first and then take one action. <search>words</search> looks up passages, which come back "
    "between <information> and </information>. <answer>a few words</answer> gives your final answer, with no "
    "explanation."
)
_NO_ACTION = "That was no action. Write <search>words</search> or <answer>a few words</answer>."
_ACTION = re.compile(r"<(search|answer)>(.*?)</\1>", re.DOTALL)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_THREADS = 8  # Tantivy releases the interpreter's lock, and a retriever of the user's may wait for a server


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]
    has_searched: bool = False


def search_qa(
    *, corpus: str | None = None, retriever: str | Function | None = None, results: int = 3, turns: int = 4
) -> Environment:
    """Answer a question by searching Wikipedia. An exact match earns 1, and any answer ends the episode.

    Args:
        corpus: A file of passages to search instead, with `contents`, or with `text` and perhaps `title`.
        retriever: A function `(query, results) -> passages` that searches instead, as file.py:function.
        results: Passages for each search.
    """
    require_at_least(1, **{"env.results": results, "env.turns": turns})
    require(corpus is None or retriever is None, "Give --env.corpus or --env.retriever, not both.")
    retrieve, version = _own(retriever) if retriever else _indexed(corpus)

    def reset(row: Row) -> tuple[Question, str]:
        text, answers = data.column(row, "question", _NAME), data.column(row, "golden_answers", _NAME)
        answers = [answers] if isinstance(answers, str) else answers
        require(isinstance(text, str) and text, "the question must be text.")
        is_texts = isinstance(answers, list) and answers and all(isinstance(answer, str) for answer in answers)
        require(is_texts, "column 'golden_answers' must be a list of texts, with at least one.")
        return Question(text, tuple(answers)), f"Answer a question in at most {turns} turns. {_HOW}\nQuestion: {text}"

    def step(question: Question, action: str) -> tuple[Question, Feedback]:
        if not (found := _ACTION.search(action)):
            return question, Feedback(_NO_ACTION, valid=False)
        if found[1] == "answer":
            return question, Feedback(reward=float(exact_match(found[2], question.answers)), done=True)
        return question._replace(has_searched=True), Feedback(_shown(retrieve(found[2].strip(), results)))

    def expert(question: Question) -> str:
        if question.has_searched or turns == 1:
            return f"<answer>{question.answers[0]}</answer>"
        return f"<search>{question.text}</search>"

    return Environment(reset, step, turns, expert, threads=_THREADS, version=version)


def exact_match(given: str, answers: Sequence[str]) -> bool:
    """Without case, punctuation or articles. Some references are nothing else, but a blank answer matches none."""
    return given.strip() != "" and _normalized(given) in map(_normalized, answers)


def _normalized(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _shown(passages: Sequence[str]) -> str:
    is_texts = isinstance(passages, list | tuple) and all(isinstance(passage, str) for passage in passages)
    require(is_texts, f"--env.retriever must return a list of texts, not {passages!r:.60}")
    parts = (passage.partition("\n") for passage in passages)
    lines = [f"Doc {number}(Title: {title}) {text}" for number, (title, _, text) in enumerate(parts, 1)]
    return "<information>" + "\n".join(lines) + "</information>"


def _indexed(file: str | None) -> tuple[Function, str]:
    if file is None:
        how = "Download wiki-18.jsonl.gz from the Hugging Face data set PeterJinGo/wiki-18-corpus."
        path = files.downloaded("search_r1/wiki-18.jsonl.gz", how)
    elif not (path := Path(file).expanduser()).is_file():
        raise Unavailable(f"--env.corpus {file}: there is no such file.")
    corpus = Corpus(path)
    return corpus.search, corpus.version


def _own(retriever: str | Function) -> tuple[Function, str]:
    if not isinstance(retriever, str):
        return retriever, ""
    function = load_function(retriever, {}, "retriever")
    return function, files.version(Path(retriever.rpartition(":")[0]).expanduser())
