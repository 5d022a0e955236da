"""UltraFeedback's pairs as Zephyr made them (arXiv 2310.16944): the best response against a random other one."""

from collections.abc import Iterator
from typing import Literal

from jaxpo.benchmarks.files import downloaded, is_in_split
from jaxpo.data import Row, read_rows
from jaxpo.errors import require
from jaxpo.usercode import Function


def ultrafeedback(split: Literal["train", "validation", "test"]) -> Iterator[Row]:
    """Pairs that have an empty side, or two equal ones, are left out."""
    name = f"{'test' if split == 'test' else 'train'}_prefs-00000-of-00001.parquet"
    how = f"Download data/{name} from the Hugging Face data set HuggingFaceH4/ultrafeedback_binarized."
    path = downloaded(f"ultrafeedback/{name}", how)
    for number, row in enumerate(read_rows(path), 1):
        is_pair = "prompt" in row and all(isinstance(row.get(side), list) for side in ("chosen", "rejected"))
        require(is_pair, f"{path}, row {number}: it needs a prompt, and messages as chosen and as rejected.")
        responses = {row[side][-1]["content"].strip() for side in ("chosen", "rejected")}
        if len(responses - {""}) == 2 and is_in_split(row["prompt"], split):
            yield {"prompt": row["chosen"][:-1], "chosen": row["chosen"][-1:], "rejected": row["rejected"][-1:]}


SETS: dict[str, Function] = {"ultrafeedback": ultrafeedback}
