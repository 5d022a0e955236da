"""A shopper who knows which product the goal was written for, and goes there in few actions."""

import re

from jaxpo.benchmarks.webshop import pages
from jaxpo.benchmarks.webshop.catalogue import Catalogue
from jaxpo.benchmarks.webshop.pages import Visit
from jaxpo.benchmarks.webshop.scoring import Scorer


def next_action(visit: Visit, shop: Catalogue, scorer: Scorer) -> str:
    if not visit.results:
        return f"search[{_query(visit, shop)}]"
    if visit.section is not None:
        label = pages.BACK
    elif visit.asin is not None:
        label = _next_option(visit, shop, scorer) or pages.BUY
    else:
        # More products than a search gives may share the name, and then the first of them is the best guess.
        rank = visit.results.index(visit.goal.asin) if visit.goal.asin in visit.results else 0
        page = rank // pages.PER_PAGE + 1
        label = visit.results[rank] if page == visit.page else pages.NEXT if page > visit.page else pages.BACK
    return f"click[{label.lower()}]"


def _query(visit: Visit, shop: Catalogue) -> str:
    """The request if that finds the product, since a learner can copy it, and otherwise the product's name."""
    request = _typed(visit.goal.instruction.partition(", and price lower than")[0])
    if visit.goal.asin in shop.search(request):
        return request
    return _typed(shop.product(visit.goal.asin).name)


def _typed(text: str) -> str:
    return " ".join(re.sub(r"[\[\]]", " ", text).lower().split())


def _next_option(visit: Visit, shop: Catalogue, scorer: Scorer) -> str | None:
    """The click that meets the most further options. The reward's match is loose, so the very value comes first."""
    goal = visit.goal
    asked = list(goal.options.values() if isinstance(goal.options, dict) else goal.options)

    def merit(at: Visit) -> tuple[int, int]:
        values = [value for _, value in at.chosen]
        return scorer.options_met(goal, values), len(set(values) & set(asked))

    merits = {
        label: merit(target)
        for label, target in pages.clicks(visit, shop).items()
        if target is not None and target.chosen != visit.chosen and label and not re.search(r"[\[\n]", label)
    }
    best = max(merits, key=merits.__getitem__, default=None)
    return best if best is not None and merits[best] > merit(visit) else None
