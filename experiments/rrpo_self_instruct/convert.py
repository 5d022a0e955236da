"""Self-Instruct's instructions with short prompts, as `train.jsonl` and `test.jsonl`.

Usage: python experiments/rrpo_self_instruct/convert.py FOLDER OUT, where FOLDER holds `seed_tasks.jsonl` and
`user_oriented_instructions.jsonl` from github.com/yizhongw/self-instruct.
"""

import json
import random
import sys
from pathlib import Path

FILES = ("seed_tasks.jsonl", "user_oriented_instructions.jsonl")
LONGEST_PROMPT = 140  # characters, to suit a CPU
TEST_ROWS = 48


def read(folder: Path) -> list[dict[str, str]]:
    answers = {}
    for name in FILES:
        for task in map(json.loads, (folder / name).read_text().splitlines()):
            instance = task["instances"][0]
            answers[f"{task['instruction']}\n\n{instance['input']}".strip()] = instance["output"].strip()
    return [{"prompt": p, "completion": answer} for p, answer in answers.items() if answer and len(p) <= LONGEST_PROMPT]


if __name__ == "__main__":
    rows, out = read(Path(sys.argv[1])), Path(sys.argv[2])
    random.Random(0).shuffle(rows)
    out.mkdir(parents=True, exist_ok=True)
    for name, part in {"test": rows[:TEST_ROWS], "train": rows[TEST_ROWS:]}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        print(f"{name}: {len(part)} rows")
