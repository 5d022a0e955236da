"""Grade every reference solution of MBPP in the sandbox, with the code environment's defaults."""

import json
import os
import sys
import time
from pathlib import Path

from jaxpo import envs
from jaxpo.rollout.environment import step_all

LEAST_PROGRAMS_A_SECOND = 20


def main() -> None:
    path = Path(os.environ.get("JAXPO_TEST_DATA", ".")) / "mbpp" / "mbpp.jsonl"
    if not path.exists():
        print("Skipped: JAXPO_TEST_DATA does not name a folder with mbpp/mbpp.jsonl.")
        return
    code, rows = envs.code(), list(map(json.loads, path.read_text().splitlines()))
    moves = [(state, code.expert(state)) for state, _ in map(code.reset, rows)]
    started = time.perf_counter()
    results = step_all(code, moves)
    rate = len(rows) / (time.perf_counter() - started)
    failures = {row["task_id"]: told.text for row, (_, told) in zip(rows, results, strict=True) if not told.done}
    print(
        f"{len(rows) - len(failures)} of {len(rows)} pass, at {rate:.0f} programs a second on {code.threads} threads."
    )
    for task, text in failures.items():
        print(f"Task {task}: {text}")
    if rate < LEAST_PROGRAMS_A_SECOND:
        sys.exit(f"Missed the target of {LEAST_PROGRAMS_A_SECOND} programs a second.")


if __name__ == "__main__":
    main()
