"""The questions, from FlashRAG's file for each set and split, or from the two that Search-R1 joined them into."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from jaxpo import data
from jaxpo.benchmarks import files
from jaxpo.data import Row
from jaxpo.errors import require

# For each set, FlashRAG's file for each split. Where the test answers are secret, papers test on the `dev` file.
_WITH_DEV = {"train": "train", "validation": "dev", "test": "test"}
_TESTED_ON_DEV = {"train": "train", "test": "dev"}
_FILES = {
    "nq": _WITH_DEV,
    "triviaqa": _WITH_DEV,
    "popqa": {"test": "test"},
    "hotpotqa": _TESTED_ON_DEV,
    "2wikimultihopqa": _TESTED_ON_DEV,
    "musique": _TESTED_ON_DEV,
    "bamboogle": {"test": "test"},
}


def nq(split: Literal["train", "validation", "test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("nq", split, files)


def triviaqa(split: Literal["train", "validation", "test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("triviaqa", split, files)


def popqa(split: Literal["test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("popqa", split, files)


def hotpotqa(split: Literal["train", "test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("hotpotqa", split, files)


def two_wiki(split: Literal["train", "test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("2wikimultihopqa", split, files)


def musique(split: Literal["train", "test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("musique", split, files)


def bamboogle(split: Literal["test"], *, files: str = "flashrag") -> Iterator[Row]:
    return _rows("bamboogle", split, files)


SETS: dict[str, Callable[..., Iterable[Row]]] = {
    "nq": nq,
    "triviaqa": triviaqa,
    "popqa": popqa,
    "hotpotqa": hotpotqa,
    "2wiki": two_wiki,
    "musique": musique,
    "bamboogle": bamboogle,
}


def _rows(name: str, split: str, origin: str) -> Iterator[Row]:
    require(origin in ("flashrag", "search_r1"), f"files must be flashrag or search_r1, not {origin!r}.")
    if origin == "flashrag":
        file = f"{name}/{_FILES[name][split]}.jsonl"
        how = f"Download {file} from the Hugging Face data set RUC-NLPIR/FlashRAG_datasets."
        path = files.downloaded(f"flashrag/{file}", how)
        rows = data.read_rows(path)
    else:
        require(
            split == "test" or (split == "train" and name in ("nq", "hotpotqa")),
            f"Search-R1's files have no {split} rows of {name}. Take them from FlashRAG's, without files=search_r1"
            + (", or give --eval-data none." if split == "validation" else "."),
        )
        how = f"Download {split}.parquet from the Hugging Face data set PeterJinGo/nq_hotpotqa_train."
        path = files.downloaded(f"search_r1/{split}.parquet", how)
        rows = (row for row in data.read_rows(path) if row.get("data_source") == name)
    for row in rows:
        is_whole = isinstance(row.get("question"), str) and "golden_answers" in row
        require(is_whole, f"{path} has a row without a question or golden_answers.")
        question = row["question"].strip().removesuffix("?") + "?"  # as Search-R1 asks it
        yield {"question": question, "golden_answers": row["golden_answers"], "task_type": name}
