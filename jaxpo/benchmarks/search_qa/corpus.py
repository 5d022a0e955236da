"""Passages in a BM25 index on disk. Tantivy builds it in bounded memory, and maps it into memory to search it."""

import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpo import data
from jaxpo.benchmarks import indexes
from jaxpo.data import Row
from jaxpo.errors import InputError, first_line, missing_extra, require

_FORMAT = 1  # raised when the same file would give another index
_WRITER_BYTES = 512 * 2**20
_LONGEST_QUERY = 64  # words
_DECIMALS = 3  # beyond these, a score depends on the order in which its words were added up


class Corpus:
    """Each passage is its title in quotes, a new line and its text, as in FlashRAG's `contents`."""

    def __init__(self, path: Path) -> None:
        try:
            import tantivy
        except ImportError as error:
            raise missing_extra("--env search_qa", "search") from error
        self._tantivy = tantivy
        words = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
        for change in (
            tantivy.Filter.lowercase(),
            tantivy.Filter.ascii_fold(),
            tantivy.Filter.stopword("english"),
            tantivy.Filter.stemmer("english"),
        ):
            words = words.filter(change)
        self._words = words.build()
        self.version = indexes.version(path)
        name = f"passages-{_FORMAT}-{self.version}"
        index = tantivy.Index.open(str(indexes.built(name, str(path), lambda folder: self._build(path, folder))))
        self._schema, self._searcher = index.schema, index.searcher()

    def search(self, query: str, results: int) -> list[str]:
        """The best passages that share a word with the query. Of equal ones, the earlier in the file comes first."""
        tantivy, words = self._tantivy, self._words.analyze(query)[:_LONGEST_QUERY]
        terms = [tantivy.Query.term_query(self._schema, "contents", word, "freq") for word in words]
        any_word = tantivy.Query.boolean_query([(tantivy.Occur.Should, term) for term in terms])
        # Tantivy breaks ties by where its threads put the passages, which differs from build to build.
        limit = results + 8
        while True:
            hits = self._searcher.search(any_word, limit, count=False).hits
            scores = [round(score, _DECIMALS) for score, _ in hits]
            if len(hits) < limit or scores[-1] < scores[results - 1]:
                break
            limit *= 8
        places = [place for _, place in hits]
        numbers = self._searcher.fast_field_values("number", places)
        best = sorted(range(len(hits)), key=lambda at: (-scores[at], numbers[at]))[:results]
        return [self._searcher.doc(places[at])["contents"][0] for at in best]

    def _build(self, path: Path, folder: Path) -> None:
        schema = self._tantivy.SchemaBuilder()
        schema.add_text_field("contents", stored=True, tokenizer_name="words", index_option="freq")
        schema.add_integer_field("number", fast=True)
        index = self._tantivy.Index(schema.build(), str(folder))
        index.register_tokenizer("words", self._words)
        writer, number = index.writer(_WRITER_BYTES), 0
        try:
            for number, row in enumerate(_rows_of(path), 1):
                document = self._tantivy.Document()
                document.add_text("contents", _contents(row, path, number))
                document.add_integer("number", number)
                writer.add_document(document)
            require(number, f"{path} has no passages.")
            writer.commit()
        finally:
            writer.wait_merging_threads()


def _rows_of(path: Path) -> Iterator[Any]:
    if not tarfile.is_tarfile(path):
        yield from data.read_rows(path)
        return
    # In spite of its name, Search-R1's wiki-18.jsonl.gz is a tar archive.
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                for line in archive.extractfile(member) or ():
                    if line.strip():
                        yield json.loads(line)
    except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError) as error:
        raise InputError(f"{path} is a damaged or unfinished archive of JSON lines: {first_line(error)}.") from error


def _contents(row: Row, path: Path, number: int) -> str:
    if isinstance(row.get("contents"), str):
        return str(row["contents"])
    if not isinstance(row.get("text"), str):
        raise InputError(f"{path}, row {number}: a passage needs contents, or text and perhaps a title.")
    return f'"{row.get("title") or ""}"\n{row["text"]}'
