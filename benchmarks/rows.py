"""A million rows: how much later training starts, and how much more memory it takes, than with a thousand.

Run `python benchmarks/rows.py`. It fails if training starts after 30 s, or the rows add 500 MB.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MANY, FEW = 1_000_000, 1_000
SECONDS, MEGABYTES = 30, 500
FLAGS = {"sft": [], "grpo": ["--reward", "final_number", "--max-new-tokens", "8"]}
CASES = [("sft", "jsonl"), ("grpo", "jsonl"), ("grpo", "csv"), ("grpo", "json"), ("grpo", "parquet")]


def rows(count: int) -> Iterator[dict[str, str]]:
    """Prompts of about 150 bytes, from a vocabulary large enough that they compress as prose does."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 8))) for _ in range(5000)]
    for number in range(count):
        prompt = f"{' '.join(rng.choices(words, k=22))}. What is {number} + 1?"
        yield {"prompt": prompt, "completion": f" {number + 1}", "answer": str(number + 1)}


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("prompt", "completion", "answer"), *map(dict.values, rows(count))])
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        elif path.suffix == ".json":
            file.write(json.dumps(list(rows(count))))
        else:
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)


def first_step(method: str, data: Path) -> tuple[float, float]:
    """Seconds until the step starts, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as out:
        command = ["train", method, "--model", "tiny", "--data", str(data), "--steps", "1", "--out", out]
        started, seen = time.perf_counter(), {}
        process = subprocess.Popen([sys.executable, "-m", "jaxpo", *command, *FLAGS[method]], stderr=subprocess.PIPE)
        for line in process.stderr:
            seen[line.split()[0]] = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"jaxpo failed: {line.decode()}")
    return seen[b"Starting:"], usage.ru_maxrss / 1000


def main() -> None:
    print("| Method | File | MB | Training starts, s | With 1,000 rows, s | Added memory, MB |")
    print("|---" * 6 + "|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for method, form in CASES:
            few, many = (Path(folder, f"{count}.{form}") for count in (FEW, MANY))
            for path, count in ((few, FEW), (many, MANY)):
                if not path.exists():  # in a process of its own, since a child's peak memory starts at its parent's
                    subprocess.run([sys.executable, __file__, str(path), str(count)], check=True)
            first_step(method, few)  # fills the compile cache, since compiling would set the peak
            (base, least), (start, peak) = first_step(method, few), first_step(method, many)
            size = many.stat().st_size / 1e6
            print(f"| {method} | {form} | {size:.0f} | {start:.1f} | {base:.1f} | {peak - least:.0f} |", flush=True)
            missed |= start > SECONDS or peak - least > MEGABYTES
    sys.exit(missed and "A target was missed.")


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
