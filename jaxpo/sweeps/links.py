"""`arms/ARM/`: links to each arm's runs. Those go by their content, since arms may share them or be renamed."""

import contextlib
import os
import re
from pathlib import Path

from jaxpo.sweeps.arms import describe
from jaxpo.sweeps.record import ARMS, SweepRecord

_LONGEST = 100


def write_links(sweep: Path, record: SweepRecord) -> None:
    """Links to the runs that have begun replace any earlier ones."""
    with contextlib.suppress(OSError):  # a mounted bucket may have no links
        for link in list((sweep / ARMS).glob("*/*")):
            if link.is_symlink():
                link.unlink()
        for folder in list((sweep / ARMS).glob("*")):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
    add_links(sweep, record)


def add_links(sweep: Path, record: SweepRecord, only: str | None = None) -> None:
    """To every run that has begun, or to `only` that one."""
    with contextlib.suppress(OSError):
        for arm in record["arms"]:
            for point in arm["points"]:
                for seed, run in point["runs"].items():
                    if only in (None, run) and (sweep / run).exists():
                        name = f"{_as_file_name(describe(point['settings']))}-seed{seed}".lstrip("-")
                        _link(sweep / ARMS / (_as_file_name(arm["name"]) or "arm") / name, sweep / run)


def _link(link: Path, run: Path) -> None:
    """Another run may have the name already."""
    target = os.path.relpath(run, link.parent)
    for own in (link, link.with_name(f"{link.name}-{run.name}")):
        if not own.exists():
            own.parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(target, target_is_directory=True)
        if own.samefile(run):
            return


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text)[:_LONGEST].strip("_.")
