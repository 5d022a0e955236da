"""The shop's pages in WebShop's text mode: what each shows, and where its buttons lead."""

from typing import NamedTuple

from jaxpo.benchmarks.webshop.catalogue import Catalogue
from jaxpo.benchmarks.webshop.scoring import Goal

PER_PAGE = 10
HOME, BACK, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
_SECTIONS = ("Description", "Features", "Reviews")


class Visit(NamedTuple):
    """Where a shopper is. Each page is reached from the one before, and sets one more field."""

    goal: Goal
    results: tuple[str, ...] | None = None
    page: int = 1
    asin: str | None = None
    chosen: tuple[tuple[str, str], ...] = ()  # options, each a name and its value
    section: str | None = None

    @property
    def listed(self) -> tuple[str, ...]:
        return (self.results or ())[(self.page - 1) * PER_PAGE : self.page * PER_PAGE]


def text(visit: Visit, shop: Catalogue) -> str:
    parts = ["Instruction:", visit.goal.instruction]
    if visit.results is None:
        parts = ["WebShop", *parts, "Search"]
    elif visit.asin is None:
        parts += [HOME, f"Page {visit.page} (Total results: {len(visit.results)})"]
        parts += [BACK, NEXT] if visit.page > 1 else [NEXT]
        for product in map(shop.product, visit.listed):
            parts += [product.asin, product.name, product.price_tag]
    else:
        product = shop.product(visit.asin)
        parts += [HOME, BACK]
        if visit.section is None:
            parts += [part for name, values in product.options.items() for part in (name, *values)]
            parts += [product.name, f"Price: {product.price_tag}", "Rating: N.A.", *_SECTIONS, BUY]
        elif visit.section != "Reviews":  # the published shop has none
            parts += [product.description] if visit.section == "Description" else product.features
    return " [SEP] ".join(part.strip() for part in parts if part)


def clicks(visit: Visit, shop: Catalogue) -> dict[str, Visit | None]:
    """Each text that can be clicked, in lower case, and where it leads. Buying leads nowhere."""
    if visit.results is None:
        return {}
    found: dict[str, Visit | None] = {HOME: Visit(visit.goal)}
    if visit.asin is None:
        if visit.page > 1:
            found[BACK] = visit._replace(page=visit.page - 1)
        found[NEXT] = visit._replace(page=visit.page + 1)  # also after the last result
        found |= {asin: visit._replace(asin=asin) for asin in visit.listed}
    elif visit.section is not None:
        found[BACK] = visit._replace(section=None)
    else:
        found[BACK] = visit._replace(asin=None, chosen=())
        found |= {section: visit._replace(section=section) for section in _SECTIONS}
        found[BUY] = None
    buttons = {label.lower(): target for label, target in found.items()}
    if BUY not in found or visit.asin is None:
        return buttons
    # A value that two options share sets only the later one.
    names = {value: name for name, values in shop.product(visit.asin).options.items() for value in values}
    for value, name in names.items():
        buttons.setdefault(value, visit._replace(chosen=tuple((dict(visit.chosen) | {name: value}).items())))
    return buttons
