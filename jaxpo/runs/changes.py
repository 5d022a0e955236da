"""What differs between a run's record and the command that would resume it."""

import logging
from pathlib import Path

from jaxpo.errors import flag, require
from jaxpo.identity import files
from jaxpo.identity.parts import Identity
from jaxpo.runs import bucket, migrations
from jaxpo.runs.record import FINGERPRINTED, FREE, Change, Record
from jaxpo.usercode import source_digest

_LISTED = 5

logger = logging.getLogger("jaxpo")


def check_resumable(run: Path, earlier: Record, record: Record) -> None:
    """Refuse other arguments, and other content in what they name."""
    before, now = earlier["arguments"], record["arguments"]
    other_values, other_contents = [], []
    for name in dict.fromkeys([*before, *now]):
        if _has_changed(name, earlier, record):
            label = "the method" if name == "method" else flag(name)
            if before.get(name) != now.get(name):
                other_values.append(f"{label} was {before.get(name)} and is now {now.get(name)}")
            else:
                other_contents.append(f"the content of {label} has changed")
    for label, digest in record["dependencies"].items():
        if earlier["dependencies"].get(label, digest) != digest:
            other_contents.append(f"the content of {label} has changed")
    # Changed flags, such as --columns, also change the content; name the causes alone.
    causes = other_values or other_contents
    require(
        not causes,
        f"{bucket.shown(run)} holds a run with different arguments: {'; '.join(causes)}. "
        "Repeat its arguments to resume it (more --steps is allowed), or give a new --out.",
    )


def _has_changed(option: str, earlier: Record, record: Record) -> bool:
    if option == "steps":
        return record["arguments"]["steps"] < earlier["arguments"]["steps"]
    if option not in FINGERPRINTED:
        return option.partition(".")[0] not in FREE and earlier["arguments"].get(option) != record["arguments"].get(
            option
        )
    role = FINGERPRINTED[option]
    if role != "model" and migrations.has_other_digests_of_rows(earlier):
        return earlier["rows"].get(role, 0) != record["rows"].get(role, 0) + record["trained_on"].get(role, 0)
    return earlier["fingerprints"].get(role) != record["fingerprints"].get(role)


def of_code(earlier: Record, identity: Identity) -> list[str]:
    """The parts of the user's code, and the files that it read, that are no longer as recorded."""
    if migrations.is_from_first_release(earlier):  # which kept a digest of each named function's own source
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


def carried_over(earlier: Record, record: Record, changed_code: list[str], step: int) -> Record:
    """The new record, with every change that makes the run unlike an unbroken one, and the files that were read."""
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
    changes = list(earlier["changes"])
    if found:
        replaced = {name: earlier.get("identity", {}).get(name) for name in changed_code}
        changes.append(Change(after_step=step, what=found, replaced=replaced))
    read = {name: digest for name, digest in earlier["files"].items() if f"the file {name}" not in changed_code}
    return {**record, "changes": changes, "files": read, "caches": earlier["caches"]}
