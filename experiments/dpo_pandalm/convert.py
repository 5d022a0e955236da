"""Turn PandaLM's labelled test set into train.jsonl and test.jsonl, with no prompt in both.

Usage: python convert.py testset-v1.json OUT
"""

import collections
import json
import sys
import zlib
from pathlib import Path
from typing import Any

TEST_SHARE = 0.3


def as_pair(row: dict[str, Any]) -> dict[str, str] | None:
    """The response that two of the three annotators preferred is chosen. None for a tie or an unusable pair."""
    winner, votes = collections.Counter(row[f"annotator{n}"] for n in (1, 2, 3)).most_common(1)[0]
    responses = [row["response1"], row["response2"]]
    if winner not in (1, 2) or votes < 2 or not all(isinstance(text, str) and text.strip() for text in responses):
        return None
    chosen, rejected = (text.strip() for text in (responses if winner == 1 else responses[::-1]))
    prompt = "\n\n".join(filter(None, (row["instruction"].strip(), row["input"].strip())))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected} if chosen != rejected else None


def main(source: Path, out: Path) -> None:
    rows = json.loads(source.read_text(encoding="utf-8"))
    splits: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for pair in filter(None, map(as_pair, rows)):
        is_test = zlib.crc32(pair["prompt"].encode()) % 100 < 100 * TEST_SHARE
        splits["test" if is_test else "train"].append(pair)
    out.mkdir(parents=True, exist_ok=True)
    for name, pairs in splits.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        print(f"{name}: {len(pairs)} pairs of {len({pair['prompt'] for pair in pairs})} prompts")
    print(f"left out: {len(rows) - sum(map(len, splits.values()))} ties and unusable pairs")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
