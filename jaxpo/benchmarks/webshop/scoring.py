"""WebShop's reward: the share of a goal's attributes, options and price that a purchase meets, scaled by its type."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.benchmarks.webshop.products import Product
from jaxpo.errors import InputError, first_line, missing_extra

_SIMILAR = 85  # out of 100
_CATEGORY_SEPARATOR = "\u203a"
# An option that holds one of these, even inside another word, counts as the first that it holds.
_COLOURS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo caramel
champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal dark denim
eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory ivy khaki
lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom mustard
natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell silver
skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905


class Goal(NamedTuple):
    instruction: str
    asin: str  # of the product that it was written for
    attributes: Sequence[str]
    options: Sequence[str] | dict[str, str]  # people gave values, and templates give names too
    price_limit: float


class Scorer:
    def __init__(self, tagger: Path) -> None:
        try:
            import spacy

            with warnings.catch_warnings(action="ignore"):  # it asks for a faster library, which gives other ratios
                from thefuzz import fuzz
        except ImportError as error:
            raise missing_extra("--env webshop", "webshop") from error
        try:
            self._tag = spacy.load(tagger, exclude=["parser", "ner", "lemmatizer"])
        except (OSError, ValueError) as error:
            raise InputError(f"{tagger} is not a spaCy pipeline: {first_line(error)}") from error
        self._ratio = fuzz.token_set_ratio
        self._nouns = functools.lru_cache(maxsize=2**14)(self._nouns_in)

    def score(self, goal: Goal, wanted: Product, bought: Product, chosen: Iterable[str]) -> float:
        met = self.attributes_met(goal, bought) + self.options_met(goal, chosen) + (bought.price <= goal.price_limit)
        return met / (len(goal.attributes) + len(goal.options) + 1) * self.type_match(wanted, bought)

    def attributes_met(self, goal: Goal, bought: Product) -> int:
        texts = [text.lower() for text in (bought.name, " ".join(bought.features), bought.description)]
        return sum(
            self._is_among(attribute, bought.attributes) or any(attribute in text for text in texts)
            for attribute in goal.attributes
        )

    def options_met(self, goal: Goal, chosen: Iterable[str]) -> int:
        asked = goal.options.items() if isinstance(goal.options, dict) else goal.options
        given = list(map(_as_colour, chosen))
        return sum(self._is_among(_as_colour(option), given) for option in asked)

    def type_match(self, wanted: Product, bought: Product) -> float:
        nouns = self._nouns(wanted.name)
        shared = len(set(nouns) & set(self._nouns(bought.name))) / len(nouns) if nouns else 0.2
        if shared < 0.1:
            return 0.1 if shared else 0.0
        is_near = wanted.query == bought.query or len(_categories(wanted) & _categories(bought)) >= 2
        return 1.0 if is_near or shared > 0.2 else 0.5

    def _is_among(self, asked: str, given: Iterable[str]) -> bool:
        return any(self._ratio(one, asked) > _SIMILAR for one in given)

    def _nouns_in(self, name: str) -> list[str]:
        return [token.text.lower() for token in self._tag(name) if token.pos_ in ("NOUN", "PROPN")]


def _as_colour(option: Any) -> str:
    """WebShop gives a template's option as a (name, value) pair, which holds a colour only as a whole value."""
    return next((colour for colour in _COLOURS if colour in option), str(option))


def _categories(product: Product) -> set[str]:
    return {category.strip() for category in product.categories.split(_CATEGORY_SEPARATOR)}
