"""From the words of a command line to options as text.

Which flags exist depends on values on the same line, as `--loss.clip` does on `--loss`, so a parser such as argparse
could not be told of them beforehand.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxpo.errors import InputError, flag, require

if TYPE_CHECKING:
    from jaxpo.commands.options import Option

HELP = ("-h", "--help", "--help-all")


def read_flags(words: Sequence[str]) -> dict[str, str | None]:
    """Each flag's value, by its name with underscores. A flag that stands alone has None."""
    flags: dict[str, str | None] = {}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        match = re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word, re.DOTALL)
        if match is None:
            raise InputError(f"Unexpected {word!r}. Options are written --name VALUE, and lists with commas.")
        name, value = match[1].replace("-", "_"), match[2]
        if value is None and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        _require_new(name, flags)
        flags[name] = value
    return flags


def with_switches(flags: Mapping[str, str | None], options: Mapping[str, "Option"]) -> dict[str, str]:
    """With `--chat` as true, and `--no-chat` as false."""
    switches = {name for name, option in options.items() if option.type in (bool, bool | None)}
    given: dict[str, str] = {}
    for name, value in flags.items():
        if value is None and name not in options and name.removeprefix("no_") in switches:
            name, value = name.removeprefix("no_"), "false"
        elif value is None:
            require(name not in options or name in switches, f"{flag(name)} needs a value.")
            value = "true"
        _require_new(name, given)
        given[name] = value
    return given


def _require_new(name: str, earlier: Mapping[str, object]) -> None:
    advice = " Join rewards with commas." if name == "reward" else ""
    require(name not in earlier, f"{flag(name)} is given twice.{advice}")
