"""WebShop's two actions, `search[words]` and `click[text]`."""

import re
from typing import Literal

from jaxpo import Environment, Episode, Feedback, data, rewards
from jaxpo.benchmarks import files
from jaxpo.benchmarks.webshop import expert, pages
from jaxpo.benchmarks.webshop.catalogue import Catalogue
from jaxpo.benchmarks.webshop.pages import Visit
from jaxpo.benchmarks.webshop.scoring import Goal, Scorer
from jaxpo.data import Row
from jaxpo.errors import require, require_at_least

_HOW = (
    "Buy the product that the instruction asks for, with the right options, in at most {turns} turns. In each turn, "
    "take one of the listed actions, and write it between <action> and </action>."
)
_TAGGED = re.compile(r"<action>(.*?)</action>", re.DOTALL)
_ACTION = re.compile(r"(.+)\[(.+)\]")
_TAGGER = (
    "It is spaCy's English pipeline, with which WebShop's reward finds nouns: run `spacy download en_core_web_sm`, "
    "and save it from Python with spacy.load('en_core_web_sm').to_disk(FOLDER)."
)


def webshop(*, products: Literal["1000", "all"] = "1000", turns: int = 15) -> Environment:
    """Find and buy a product in WebShop. A purchase ends the episode, and earns its score from 0 to 1.

    Args:
        products: The shop with the first 1,000 products, or with all 1.18 million.
    """
    require_at_least(1, **{"env.turns": turns})
    tagger = files.downloaded("webshop/en_core_web_sm", _TAGGER)
    scorer, shop = Scorer(tagger), Catalogue(products)

    def shown(visit: Visit) -> str:
        actions = [f"click[{label}]" for label in pages.clicks(visit, shop)] or ["search[words]"]
        return f"{pages.text(visit, shop)}\nActions: {', '.join(actions)}"

    def reset(row: Row) -> tuple[Visit, str]:
        goal = Goal(*(data.column(row, name, "--env webshop") for name in Goal._fields))
        own = row.get("products", products)
        require(own == products, f"this goal is for another shop. Give --env.products {own}.")
        shop.product(goal.asin)
        return Visit(goal), f"{_HOW.format(turns=turns)}\n{shown(Visit(goal))}"

    def step(visit: Visit, action: str) -> tuple[Visit, Feedback]:
        tagged = _TAGGED.search(action := action.lower())
        found = _ACTION.match((tagged[1] if tagged else action).strip())
        verb, argument = found.groups() if found else ("", "")
        if verb == "search":  # on any page
            visit = Visit(visit.goal, tuple(shop.search(argument)))
            return visit, Feedback(shown(visit))
        clicks = pages.clicks(visit, shop)
        if verb != "click" or argument not in clicks:
            return visit, Feedback(shown(visit), valid=False)
        if (target := clicks[argument]) is not None:
            return target, Feedback(shown(target))
        wanted, bought = shop.product(visit.goal.asin), shop.product(str(visit.asin))
        return visit, Feedback(reward=scorer.score(visit.goal, wanted, bought, dict(visit.chosen).values()), done=True)

    def played(visit: Visit) -> str:
        return f"<action>{expert.next_action(visit, shop, scorer)}</action>"

    return Environment(reset, step, turns, played, version=f"{shop.version} {files.version(tagger)}")


def webshop_success(episode: Episode) -> dict[str, float] | None:
    """1 for a purchase with the full score and otherwise 0, as verl-agent trains. The score itself is only logged."""
    score = rewards.env(episode)
    return None if score is None else {"reward": float(score == 1), "task_score": score}
