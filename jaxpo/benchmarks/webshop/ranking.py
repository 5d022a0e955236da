"""The ranking of WebShop's search, which is Pyserini's default: Lucene's English words and its BM25, without Java."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxpo.errors import missing_extra

_K1, _B = 0.9, 0.4
_STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these they this "  # noqa: SIM905
    "to was will with".split()
)
# Unicode's word boundaries (UAX 29), as far as product pages need them.
_LETTER, _DIGIT = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"\p{WB=Numeric}"
_MARKS = r"[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*"
_RUN = rf"(?:[{_LETTER[1:-1]}{_DIGIT}\p{{WB=ExtendNumLet}}]+{_MARKS})+"
_MID = r"\p{WB=MidNumLet}'"
_JOINT = rf"(?<={_LETTER})[{_MID}\p{{WB=MidLetter}}](?={_LETTER})|(?<={_DIGIT})[{_MID}\p{{WB=MidNum}}](?={_DIGIT})"
_SINGLE = r"[\p{Han}\p{Hiragana}\p{Extended_Pictographic}\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705]"
_OTHER = r"\p{WB=Katakana}+|\p{Line_Break=SA}+|\p{Regional_Indicator}{2}"
_WORD = rf"{_RUN}(?:(?:{_JOINT}){_RUN})*|{_SINGLE}{_MARKS}|{_OTHER}"
_EXACT_LENGTHS = 24


def words(text: str) -> list[str]:
    return _analyzer()(text)


@functools.cache
def _analyzer() -> Callable[[str], list[str]]:
    try:
        import regex
        from nltk.stem.porter import PorterStemmer
    except ImportError as error:
        raise missing_extra("WebShop", "webshop") from error
    split, porter = regex.compile(_WORD).findall, PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS)

    @functools.lru_cache(maxsize=2**19)
    def stem(word: str) -> str:
        word = word[:-2] if word.endswith(("'s", "\u2019s")) else word
        return "" if word in _STOP_WORDS or not word.strip("_\u202f") else str(porter.stem(word))

    return lambda text: list(filter(None, map(stem, split(text.lower()))))


def length_terms(lengths: np.ndarray) -> np.ndarray:
    """For products of these numbers of words `[P]`, what BM25 adds to a word's count in its denominator `[P]`."""
    # Lucene keeps a length in one byte: small ones exactly, and of the excess only the four leading bits.
    excess = np.maximum(lengths.astype(np.int64) - _EXACT_LENGTHS, 0)
    dropped = np.maximum(np.frexp(excess)[1] - 4, 0)
    kept = lengths - excess + (excess >> dropped << dropped)
    return _K1 * (1 - _B + _B * kept / lengths.mean())


def weights(counts: np.ndarray, terms: np.ndarray, products: int) -> np.ndarray:
    """A word's score `[H]` in the products that have it, from its counts `[H]` and their length terms `[H]`."""
    rarity = math.log(1 + (products - len(counts) + 0.5) / (len(counts) + 0.5))
    return rarity * counts / (counts + terms)
