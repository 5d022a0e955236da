"""Answer a question by searching passages with BM25."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpo.codec import stored_by_name
from jaxpo.data import rows, sources
from jaxpo.data.sources import Row
from jaxpo.data.store import Store
from jaxpo.envs.answers import accepted_answers, matches, question_of, tagged
from jaxpo.errors import missing_extra, require, require_at_least
from jaxpo.rollout.environment import Environment, Feedback

_NAME = "the search environment"
_HOW = "Search with <search>words</search>, or finish with <answer>a few words</answer>."
_TEXT_COLUMNS = ("text", "contents", "paragraph_text")


@stored_by_name
class SearchQuestion(NamedTuple):
    answers: tuple[str, ...]
    passages: tuple[str, ...]  # the row's own, if there is no corpus


def search(*, corpus: str | None = None, results: int = 3, characters: int = 500, turns: int = 4) -> Environment:
    """A right answer earns 1, and any answer ends the episode.

    Args:
        corpus: A file of rows with `text` and perhaps `title`. Without one, each row's `paragraphs` are searched.
        results: Passages for each search, of which `characters` each are shown.
    """
    require_at_least(1, **{"env.results": results, "env.characters": characters})
    _library()
    documents, passages = sources.read_source(corpus) if corpus else [], list[str]()
    for document in documents:
        with rows.located(document):
            passages.append(_passage(document.row))
    shared, own = _index(passages) if passages else None, functools.lru_cache(maxsize=256)(_index)

    def reset(row: Row) -> tuple[SearchQuestion, str]:
        paragraphs = [] if shared else rows.column(row, "paragraphs", f"{_NAME} without --env.corpus")
        require(
            shared or (isinstance(paragraphs, list) and paragraphs), "column 'paragraphs' must be a list of passages."
        )
        question = SearchQuestion(accepted_answers(row, _NAME), tuple(map(_passage, paragraphs)))
        return question, f"Answer the question. {_HOW}\nQuestion: {question_of(row, _NAME)}"

    def step(question: SearchQuestion, action: str) -> tuple[SearchQuestion, Feedback]:
        tag, content = tagged(action, "search", "answer")
        if tag == "answer":
            return question, Feedback(reward=float(matches(content, question.answers)), done=True)
        if tag is None:
            return question, Feedback(_HOW, valid=False)
        found = (shared or own(question.passages))(content)[:results]
        return question, Feedback("\n".join(passage[:characters] for passage in found) or "Nothing was found.")

    return Environment(reset, step, turns, version=Store(documents).fingerprint)


def _library() -> Any:
    try:
        import bm25s
    except ImportError as error:
        raise missing_extra("--env search", "search") from error
    logging.getLogger("bm25s").setLevel(logging.WARNING)
    return bm25s


def _passage(document: Any) -> str:
    document = {"text": document} if isinstance(document, str) else document
    text = next((document[name] for name in _TEXT_COLUMNS if name in document), None)
    require(isinstance(text, str), f"a passage needs text in one of {', '.join(_TEXT_COLUMNS)}.")
    return f"{document['title']}: {text}" if document.get("title") else str(text)


def _index(passages: Sequence[str]) -> Callable[[str], list[str]]:
    """From a query to the passages that share a word with it, the best first."""

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    def ranked(query: str) -> list[str]:
        scores = index.get_scores(words(query)) if words(query) else np.zeros(0)
        found = np.flatnonzero(scores > 0)
        return [passages[number] for number in found[np.argsort(-scores[found], kind="stable")]]

    index = _library().BM25()
    index.index(list(map(words, passages)), show_progress=False)
    return ranked
