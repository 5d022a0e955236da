"""A model that thinks first writes its thoughts between two tags, and then its reply."""

import re

TAGS = OPEN, CLOSE = "<think>", "</think>"
NONE = f"\n{CLOSE}\n\n"  # ends thoughts that a template opened
_OPENED = re.compile(rf"{OPEN}\s*\Z")


def opened_by(prompt: str) -> str:
    """The end of a prompt that opens the thoughts itself, as some chat templates do."""
    opened = _OPENED.search(prompt)
    return opened[0] if opened else ""


def reply(text: str) -> str:
    """What follows the thoughts. Thoughts that never end have no reply."""
    _, closed, rest = text.rpartition(CLOSE)
    if rest.lstrip().startswith(OPEN):
        return ""
    return rest.lstrip() if closed else text
