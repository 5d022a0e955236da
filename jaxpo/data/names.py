"""The names of columns, as people type them and as jaxpo reads them."""

import functools
import re

# Their cells are text, whatever they look like.
TEXT = frozenset({"prompt", "completion", "answer", "chosen", "rejected", "text", "instruction", "input", "output"})
TEXT |= {"question", "problem", "response", "solution"}
KNOWN = TEXT | {"messages", "conversations", "label", "task_type"}


@functools.lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """`Task Type ` as `task_type`."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_") or name


@functools.lru_cache(maxsize=256)
def renaming(names: tuple[str, ...]) -> tuple[tuple[str, str], ...] | None:
    """Each name to read with the column that it comes from, or None if they are the same.

    A name that a function could ask for as it stands, such as `testCases`, stays beside its plain form.
    """
    found = {name: name for name in names}
    for name in names:
        if (new := normalized(name)) not in found:
            found[new] = name
            if new in KNOWN or not name.isidentifier():
                del found[name]
    return None if tuple(found) == names else tuple(found.items())
