"""The code that this user has named or trained with. A run's record may name only that, since it may be anyone's."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.rewards.scoring import split_weight

_NAMING_CODE = ("reward", "env", "loss", "reduction")  # the options that `jaxpo eval` takes from a record


def remember(arguments: Mapping[str, Any]) -> None:
    named = (part for option in _NAMING_CODE for part in str(arguments.get(option)).split(","))
    for name in (split_weight(part)[1] for part in named if ":" in part):
        with contextlib.suppress(OSError):  # without a home to write to, the user names it again
            (mark := _mark(name)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()


def knows(name: str) -> bool:
    """For `file.py:function` or `module:name`."""
    return _mark(name).exists()


def _mark(name: str) -> Path:
    file, _, function = name.rpartition(":")
    whole = f"{Path(file).expanduser().resolve()}:{function}" if file.endswith(".py") else name
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "jaxpo" / "trusted" / hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:32]
