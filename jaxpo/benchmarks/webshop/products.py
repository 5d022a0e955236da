"""WebShop's product files, read a product at a time, since the full one has gigabytes of JSON."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.errors import InputError, first_line, require

_UNPRICED = 100.0
_BETWEEN = re.compile(r"[\s,:]*")
_READ = 2**20  # characters at a time
_LONGEST = 2**24  # characters of one product
_decode = json.JSONDecoder().raw_decode


class Product(NamedTuple):
    asin: str
    name: str
    description: str
    features: list[str]
    options: dict[str, list[str]]
    attributes: list[str]
    price_tag: str  # what pages show, which may be a range
    price: float
    department: str
    query: str  # the search that found it when the shop was scraped
    categories: str  # from the widest to the narrowest

    @property
    def searched_text(self) -> str:
        """Only the first of its features can be searched for."""
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.name, self.description, *self.features[:1], options])


def product_of(scraped: dict[str, Any], attributes: list[str]) -> Product:
    prices = [float(re.sub(r"[^\d.]", "", part)) for part in (scraped.get("pricing") or "").split("$")[1:]][:2]
    prices = prices or [_UNPRICED]
    options = {}
    for name, choices in (scraped["customization_options"] or {}).items():
        if choices is not None:
            options[name.lower()] = [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
    features = scraped["small_description"]
    return Product(
        asin=scraped["asin"],
        name=scraped["name"],
        description=scraped["full_description"],
        features=features if isinstance(features, list) else [features],
        options=options,
        attributes=attributes,
        price_tag=" to ".join(f"${price}" for price in prices),
        # WebShop draws it anew at each start, without a seed.
        price=random.Random(scraped["asin"]).uniform(prices[0], prices[-1]),
        department=scraped["category"],
        query=scraped["query"].lower().strip(),
        categories=scraped["product_category"],
    )


def items_in(path: Path, brackets: str) -> Iterator[Any]:
    """The items of a JSON array (`[]`), or an object's keys and values in turn (`{}`). None may be a bare number."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text, at = file.read(_READ).lstrip(), 1
            require(text.startswith(brackets[0]), f"{path} is not WebShop's file, which starts with {brackets[0]}.")
            while True:
                at = next(_BETWEEN.finditer(text, at)).end()
                if text.startswith(brackets[1], at):
                    return
                try:
                    item, at = _decode(text, at)
                except json.JSONDecodeError:
                    more = file.read(_READ)
                    if not more or len(text) - at > _LONGEST:
                        raise
                    text, at = text[at:] + more, 0
                else:
                    yield item
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = getattr(error, "msg", first_line(error)).removesuffix(" starting at")
        raise InputError(f"{path} is damaged or unfinished JSON ({cause}). Download it again.") from error
