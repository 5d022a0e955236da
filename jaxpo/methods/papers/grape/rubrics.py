"""Read a rubric file, and check the data against it."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpo import InputError, Task, data
from jaxpo.data import Row
from jaxpo.errors import did_you_mean, require
from jaxpo.rewards import Reward, check_rewards, load_reward
from jaxpo.usercode import hyperparameters_of

_FILE_KEYS = {"item": list, "category": dict, "column": str}
_ITEM_KEYS = {"name": str, "weight": float, "reward": str, "settings": dict, "criterion": str}
_KINDS = {str: "text", float: "a number", int: "a whole number", bool: "true or false", dict: "a table"}
_KINDS[list] = "a list of items, each under a header in double brackets"
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")


@dataclasses.dataclass(frozen=True)
class Item:
    """One line of a rubric. A program scores it if it has a `reward`, and otherwise the judge answers its criterion."""

    name: str
    label: str  # the name within its category, for metrics and state
    weight: float
    reward: Reward | None
    criterion: str

    def criterion_for(self, row: Row) -> str:
        """The criterion, with each `{{column}}` filled in."""

        def value(match: re.Match[str]) -> str:
            found = data.column(row, match[1], "the criterion")
            require(found is not None, f"column {match[1]!r}, which the criterion needs, is null.")
            return str(found)

        return _PLACEHOLDER.sub(value, self.criterion)


@dataclasses.dataclass(frozen=True)
class Rubric:
    """The items of each category. A file without categories has one, named "", and no column."""

    text: str
    column: str | None
    categories: Mapping[str, tuple[Item, ...]]

    def items_for(self, task: Task) -> tuple[Item, ...]:
        if self.column is None:
            return self.categories[""]
        with data.located(task):
            category = str(data.column(task.row, self.column, "the rubric"))
            known = f"there are rubrics for {', '.join(self.categories)}.{did_you_mean(category, self.categories)}"
            require(category in self.categories, f"the category {category!r:.60} has no rubric; {known}")
        return self.categories[category]

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse a row that has no rubric, or lacks a column that one of its items needs."""
        for task in tasks:
            for item in self.items_for(task):
                with about(f"Rubric item {item.label}"):
                    check_rewards([item.reward] if item.reward else [], [task])
                    with data.located(task):
                        item.criterion_for(task.row)


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Name the subject in any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__


def read_rubric(path: Path) -> Rubric:
    text = data.read_text(path, f"--rubric {path}")
    file = data.parse_toml(text, f"--rubric {path}")
    with about(str(path)):
        _check_table(file, _FILE_KEYS)
        named = file.get("category", {})
        require(named or "column" not in file, "column says where a row's category is, but there are no categories.")
        _check_table(named, dict.fromkeys(named, list))
        require("" not in named, "a category has an empty name.")
        categories = {
            name: _read_items(name, file.get("item", []), own, path.parent) for name, own in (named or {"": []}).items()
        }
    return Rubric(text, file.get("column", "category") if named else None, categories)


def _read_items(category: str, shared: list[Any], own: list[Any], folder: Path) -> tuple[Item, ...]:
    header = f"[[category.{category}]]" if category else "[[item]]"
    items: dict[str, Item] = {}
    for source, tables in (("[[item]]", shared), (header, own)):
        for number, table in enumerate(tables, 1):
            with about(f"{source} number {number}"):
                item = _read_item(category, table, folder)
                require(item.name not in items, f"there is already an item named {item.name!r}.")
            items[item.name] = item
    require(items, f"there are no items. Start each with {header}.")
    require(any(item.weight for item in items.values()), f"every {header} has weight 0.")
    return tuple(items.values())


def _read_item(category: str, table: Any, folder: Path) -> Item:
    require(isinstance(table, dict), f"an item must be a table, not {table!r:.40}.")
    _check_table(table, _ITEM_KEYS)
    name, weight, criterion = table.get("name", ""), table.get("weight", 1), table.get("criterion", "").strip()
    require(re.fullmatch(r"[\w-]+", name), "it needs a name made of letters, digits, _ and -.")
    require(name != "score", "the name 'score' is taken: reward/score is the whole rubric's reward.")
    require(0 <= weight < math.inf, f"weight must be finite and at least 0, not {weight}.")
    either = "it needs either a reward, for a program to score it, or a criterion, for the judge."
    require(("reward" in table) != ("criterion" in table) and (criterion or "reward" in table), either)
    require("reward" in table or "settings" not in table, "settings belong to a reward, and this item has none.")
    reward = None if criterion else _read_reward(table["reward"], table.get("settings", {}), folder)
    return Item(name, f"{category}/{name}" if category else name, float(weight), reward, criterion)


def _read_reward(spec: str, settings: Mapping[str, Any], folder: Path) -> Reward:
    function = load_reward(str(folder / Path(spec).expanduser()) if ".py:" in spec else spec)
    kinds = {
        name: p.annotation if p.annotation in _KINDS else type(p.default)
        for name, p in hyperparameters_of(function).items()
    }
    with about(f"the settings of {spec}"):
        _check_table(
            settings, {name: kind if kind in (str, float, int, bool) else object for name, kind in kinds.items()}
        )
    return Reward(functools.partial(function, **settings), given_as=spec)


def _check_table(table: Mapping[str, Any], kinds: Mapping[str, type]) -> None:
    for key, value in table.items():
        known = f"the keys are {', '.join(kinds)}." if kinds else "it takes none."
        require(key in kinds, f"unknown key {key!r}; {known}{did_you_mean(key, kinds)}")
        if kinds[key] is not object:
            fits = type(value) is kinds[key] or (kinds[key] is float and type(value) is int)
            require(fits, f"{key} must be {_KINDS[kinds[key]]}, not {value!r:.40}.")
