"""WebShop's products, their instructions and their words in one SQLite file, which is searched without loading it."""

import array
import collections
import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpo.benchmarks import files, indexes
from jaxpo.benchmarks.webshop import ranking
from jaxpo.benchmarks.webshop.products import Product, items_in, product_of
from jaxpo.errors import InputError, first_line, require

RESULTS = 50
_FORMAT = 1  # raised when the same files would give another catalogue
_BATCH = 20_000  # products whose words are in memory at once
_FILES = {
    "1000": ("items_shuffle_1000.json", "items_ins_v2_1000.json"),
    "all": ("items_shuffle.json", "items_ins_v2.json", "items_human_ins.json"),
}
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE product (number INTEGER PRIMARY KEY, asin TEXT UNIQUE, fields TEXT);
CREATE TABLE instruction (number INTEGER, fields TEXT);
CREATE TABLE posting (word TEXT, pairs BLOB);  -- a batch's products that have the word, each with its count
CREATE TABLE lengths (batch BLOB);
CREATE TEMP TABLE labels (asin TEXT PRIMARY KEY, fields TEXT);
"""


class Catalogue:
    def __init__(self, products: str) -> None:
        require(products in _FILES, f"WebShop's products must be 1000 or all, not {products!r}.")
        size = "all" if products == "all" else "small"
        how = f"`./setup.sh -d {size}` in github.com/princeton-nlp/WebShop downloads it into data/."
        paths = [files.downloaded(f"webshop/{name}", how) for name in _FILES[products]]
        self.version = indexes.version(*paths)
        folder = indexes.built(f"webshop-{_FORMAT}-{self.version}", str(paths[0]), lambda to: _build(to, *paths))
        address = f"{(folder / 'shop.db').absolute().as_uri()}?immutable=1"
        self._select = sqlite3.connect(address, uri=True, check_same_thread=False).execute
        self._length_terms = ranking.length_terms(self._numbers("SELECT batch FROM lengths ORDER BY rowid"))

    def product(self, asin: str) -> Product:
        found = self._select("SELECT fields FROM product WHERE asin = ?", [asin]).fetchone()
        require(found, f"the shop has no product {asin!r}.")
        return Product(*json.loads(found[0]))

    def instructions(self) -> Iterator[tuple[Product, dict[str, Any]]]:
        """In the order of the products' file."""
        query = "SELECT p.fields, i.fields FROM instruction i JOIN product p USING (number) ORDER BY i.rowid"
        for product, instruction in self._select(query):
            yield Product(*json.loads(product)), json.loads(instruction)

    def search(self, query: str) -> list[str]:
        """The best products that share a word with the query. Of equal ones, the lower ASIN comes first."""
        scores = np.zeros(len(self._length_terms))
        for word, times in collections.Counter(ranking.words(query)).items():
            numbers, counts = self._numbers("SELECT pairs FROM posting WHERE word = ?", word).reshape(-1, 2).T
            scores[numbers] += times * ranking.weights(counts, self._length_terms[numbers], len(scores))
        found = np.flatnonzero(scores)
        if len(found) > RESULTS:
            found = found[scores[found] >= np.partition(scores[found], -RESULTS)[-RESULTS]]
        asins = [self._select("SELECT asin FROM product WHERE number = ?", [n]).fetchone()[0] for n in found.tolist()]
        return [asin for _, asin in sorted(zip(-scores[found], asins, strict=True))[:RESULTS]]

    def _numbers(self, query: str, *values: str) -> np.ndarray:
        return np.frombuffer(b"".join(blob for (blob,) in self._select(query, values)), np.int32)


def _build(folder: Path, products: Path, labels: Path, human: Path | None = None) -> None:
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as shop:
        shop.executescript(_TABLES)
        labelled = ((asin, json.dumps(fields)) for asin, fields in _entries_in(labels))
        shop.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?)", labelled)
        texts = _stored(shop, products, dict(_entries_in(human)) if human else None)
        for first in itertools.count(0, _BATCH):
            postings: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("i"))
            lengths = array.array("i")
            for number, text in enumerate(itertools.islice(texts, _BATCH), first):
                lengths.append(len(words := ranking.words(text)))
                for word, count in collections.Counter(words).items():
                    postings[word].extend((number, count))
            if not lengths:
                require(first, f"{products} has no products.")
                break
            shop.executemany("INSERT INTO posting VALUES (?, ?)", postings.items())
            shop.execute("INSERT INTO lengths VALUES (?)", [lengths])
        shop.execute("CREATE INDEX by_word ON posting (word)")
        shop.commit()


def _entries_in(path: Path) -> Iterator[tuple[str, Any]]:
    items = items_in(path, "{}")
    return zip(items, items, strict=False)


def _stored(shop: sqlite3.Connection, path: Path, human: dict[str, Any] | None) -> Iterator[str]:
    """Stores each product with its instructions, which are the human ones if given, and gives its text to search."""
    number = 0
    for place, scraped in enumerate(items_in(path, "[]"), 1):
        try:
            asin = scraped["asin"]
            is_repeated = shop.execute("SELECT 1 FROM product WHERE asin = ?", [asin]).fetchone()
            if asin == "nan" or len(asin) > 10 or is_repeated:
                continue
            found = shop.execute("SELECT fields FROM labels WHERE asin = ?", [asin]).fetchone()
            labels = json.loads(found[0]) if found else {}
            product = product_of(scraped, labels.get("attributes", []))
            text = product.searched_text
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{path}, product {place} is not in WebShop's format: {cause}.") from error
        shop.execute("INSERT INTO product VALUES (?, ?, ?)", [number, asin, json.dumps(product)])
        for instruction in [labels] if human is None else human.get(asin, []):
            if instruction.get("instruction") is not None and instruction.get("instruction_attributes"):
                shop.execute("INSERT INTO instruction VALUES (?, ?)", [number, json.dumps(instruction)])
        number += 1
        yield text
