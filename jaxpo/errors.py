"""Refuse bad input with `InputError`, the one exception that the command line prints without a traceback."""

import contextlib
import difflib
import errno
import os
from collections.abc import Iterable, Iterator

__all__ = ["did_you_mean", "flag", "require", "require_at_least"]

FREE_SOME_SPACE = "Free some space and repeat the command, which carries on from what was saved."


class InputError(ValueError):
    """Something the user supplied cannot be used; the message says what, where, and the likely fix."""


class Unavailable(InputError):
    """An extra, a data file or a device that this machine lacks. A dry run only warns of it."""


def missing_extra(user: str, extra: str) -> Unavailable:
    return Unavailable(f"{user} needs an extra. Run: pip install 'jaxpo[{extra}]'")


@contextlib.contextmanager
def full_disk_explained(path: object) -> Iterator[None]:
    """Each library reports it as an error of its own kind, and only the system's words are common to all."""
    try:
        yield
    except Exception as error:
        for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
            if reason in f"{error} {error.__cause__}":
                raise InputError(f"The disk is full, while writing {path} ({reason}). {FREE_SOME_SPACE}") from error
        raise


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, naming the closest known name; empty if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require(condition: object, message: str) -> None:
    """Raise an `InputError` with this message, unless the condition holds."""
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def flag(name: str) -> str:
    """How an option is spelt on the command line."""
    return "--" + name.replace("_", "-")


def require_at_least(minimum: float, **options: float | None) -> None:
    """Refuse, by its flag, any of these options that is below the minimum. None passes."""
    for name, value in options.items():
        require(value is None or value >= minimum, f"{flag(name)} must be at least {minimum}, not {value}.")
