"""What differs between a run's record and the command that would resume it, besides the arguments."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.errors import require
from jaxpo.identity import files
from jaxpo.identity.parts import Identity
from jaxpo.runs import bucket
from jaxpo.usercode import source_digest

_LISTED = 5

logger = logging.getLogger("jaxpo")


def of_code(earlier: Mapping[str, Any], identity: Identity) -> list[str]:
    """The parts of the user's code, and the files that it read, that are no longer as recorded."""
    if "identity" not in earlier:  # release 0.1 kept a digest of each named function's own source
        sources: dict[str, set[str | None]] = {}
        for function in identity.functions:
            sources.setdefault(function.__name__.strip("<>"), set()).add(source_digest(function))
        known = ((name, digest) for name, digest in earlier["code"].items() if digest and name in sources)
        return [f"the source of {name}" for name, digest in known if digest not in sources[name]]
    parts = earlier["identity"], identity.parts
    before, now = ({name: digest for name, digest in own.items() if name not in earlier["caches"]} for own in parts)
    # A part that comes or goes is the effect of another's change, if there is one.
    edited = [name for name in before if now.get(name, before[name]) != before[name]]
    edited = edited or sorted(before.keys() ^ now.keys())
    return edited + [f"the file {name}" for name in files.changed(earlier["files"], earlier["directory"])]


def check_code(run: Path, changed: list[str], is_accepted: bool, is_finished: bool) -> None:
    listed = ", ".join(changed[:_LISTED])
    if len(changed) > _LISTED:
        listed += f" and {len(changed) - _LISTED} more"
    about = (
        f"{bucket.shown(run)} was trained with other code: {listed} {'has' if len(changed) == 1 else 'have'} changed."
    )
    require(not (changed and is_finished), f"{about} It has finished, so give a new --out to train with this code.")
    require(
        not changed or is_accepted,
        f"{about} Undo that, give a new --out, or add --accept-changed-code to carry on with the new code.",
    )


def carried_over(
    earlier: Mapping[str, Any], record: Mapping[str, Any], changed_code: list[str], step: int
) -> dict[str, Any]:
    """For the new record: every change that makes the run unlike an unbroken one, and the files that were read."""
    before, now = earlier["arguments"], record["arguments"]
    found = [f"{name[0].upper()}{name[1:]} changed." for name in changed_code]
    spans_run = now["schedule"] != "constant" and now["decay_steps"] is None and "stages" not in record
    if now["steps"] != before["steps"] and spans_run:
        found.append(f"The {now['schedule']} schedule now ends at step {now['steps']}, so the learning rate rises.")
    for name, version in record["versions"].items():
        if earlier["versions"].get(name) != version:
            found.append(f"This run last trained with {name} {earlier['versions'].get(name)}, not {version}.")
    for sentence in found:
        logger.warning("%s", sentence)
    replaced = {name: earlier.get("identity", {}).get(name) for name in changed_code}
    new = [{"after_step": step, "what": found, "replaced": replaced}] if found else []
    read = {name: digest for name, digest in earlier.get("files", {}).items() if f"the file {name}" not in changed_code}
    return {"changes": [*earlier.get("changes", ()), *new], "files": read, "caches": earlier.get("caches", [])}
