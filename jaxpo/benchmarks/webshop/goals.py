"""WebShop's goals, in its order and its splits."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from jaxpo.benchmarks.webshop.catalogue import Catalogue
from jaxpo.benchmarks.webshop.products import Product
from jaxpo.data import Row

_SHUFFLE_SEED = 233
_SPLITS = {"test": slice(500), "validation": slice(500, 1500), "train": slice(1500, None)}
_PRICE_LIMITS = range(10, 1000, 10)
_NO_LIMIT = 1_000_000


def goals(split: str, *, products: str = "1000") -> list[Row]:
    """The small shop has goals made from templates, and the full one has goals that people wrote."""
    found: list[Row] = []
    for number, (product, instruction) in enumerate(Catalogue(products).instructions()):
        limit = _price_limit(product, number)
        price = "" if limit == _NO_LIMIT else f", and price lower than {limit:.2f} dollars"
        shared = {"asin": product.asin, "attributes": instruction["instruction_attributes"], "price_limit": limit}
        shared |= {"products": products, "task_type": product.department}
        if products == "all":
            requests: Any = [(instruction["instruction"].strip("."), instruction["instruction_options"])]
        else:
            requests = _with_each_choice(instruction["instruction"], product)
        found += [{"instruction": text + price, "options": options, **shared} for text, options in requests]
    random.Random(_SHUFFLE_SEED).shuffle(found)
    return found[_SPLITS[split]]


def _with_each_choice(text: str, product: Product) -> Iterator[tuple[str, dict[str, str]]]:
    names = sorted(product.options)
    for values in itertools.product(*map(product.options.__getitem__, names)):
        chosen = dict(zip(names, values, strict=True))
        listed = ", and ".join(f"{name}: {value}" for name, value in chosen.items())
        yield f"{text} with {listed}" if chosen else text, chosen


def _price_limit(product: Product, number: int) -> int:
    """The higher of two of the next four round prices. WebShop draws it anew at each start, without a seed."""
    above = [limit for limit in _PRICE_LIMITS if limit > product.price][:4]
    return max(random.Random(number).sample(above, 2)) if len(above) > 1 else _NO_LIMIT
