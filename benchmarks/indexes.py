"""The time and memory of the indexes of passages and of WebShop's products, on made-up text.

Run `python benchmarks/indexes.py passages 1000000` or `python benchmarks/indexes.py products 100000`.
Words follow Zipf's law, less the 30 commonest, which stand for the stop words that neither index keeps.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

VOCABULARY, QUERIES = 300_000, 300


def texts(count: int, length: int, seed: int) -> Iterator[str]:
    rng = np.random.default_rng(seed)
    words = np.array([f"w{number:x}" for number in range(VOCABULARY)], object)
    for start in range(0, count, 10_000):
        ranks = 30 * (VOCABULARY / 30) ** rng.random((min(10_000, count - start), length))
        yield from map(" ".join, words[ranks.astype(int)].tolist())


def write(kind: str, count: int, folder: Path) -> None:
    if kind == "passages":  # Wikipedia's have 100 words, about 70 of them indexed
        with (folder / "passages.jsonl").open("w") as file:
            file.writelines(json.dumps({"contents": f'"title"\n{text}'}) + "\n" for text in texts(count, 70, 0))
        return
    (shop := folder / "webshop").mkdir()
    (shop / "items_ins_v2.json").write_text("{}")
    (shop / "items_human_ins.json").write_text("{}")
    blank = dict.fromkeys(["name", "small_description", "customization_options", "category", "query"], "")
    with (shop / "items_shuffle.json").open("w") as file:
        for number, text in enumerate(texts(count, 180, 0)):
            product = blank | {"asin": str(number), "full_description": text, "product_category": ""}
            file.write(("," if number else "[") + json.dumps(product))
        file.write("]")


def measure(kind: str, folder: Path) -> None:
    from jaxpo.benchmarks.search_qa.corpus import Corpus
    from jaxpo.benchmarks.webshop.catalogue import Catalogue

    queries = list(texts(QUERIES, 8, 1))
    before, started, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    index = Corpus(folder / "passages.jsonl") if kind == "passages" else Catalogue("all")
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    print(f"ready in {seconds:.2f} s ({cpu:.2f} s of CPU), with {peak_megabytes() - before:.0f} MB more memory")
    search = (lambda query: index.search(query, 3)) if kind == "passages" else index.search
    search(queries[0])
    started = time.process_time()
    assert all(map(search, queries))
    print(f"    {(time.process_time() - started) / QUERIES * 1000:.1f} ms of CPU for a search of 8 words")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main(kind: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(kind, count, Path(folder))
        places = os.environ | {"JAXPO_DATA": folder, "XDG_CACHE_HOME": folder}
        for start in ("First start: ", "Second start: "):
            print(start, end="", flush=True)
            subprocess.run([sys.executable, __file__, "measure", kind, folder], env=places, check=True)
        size = sum(path.stat().st_size for path in Path(folder, "jaxpo").rglob("*"))
        print(f"The index has {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    measure(sys.argv[2], Path(sys.argv[3])) if sys.argv[1] == "measure" else main(sys.argv[1], int(sys.argv[2]))
