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
        for arm in record["arms"]:
            for point in arm["points"]:
                for seed, run in point["runs"].items():
                    name = f"{_as_file_name(describe(point['settings']))}-seed{seed}".lstrip("-")
                    link = sweep / ARMS / (_as_file_name(arm["name"]) or "arm") / name
                    if (sweep / run).exists():
                        link = link.with_name(f"{name}-{Path(run).name}") if link.exists() else link
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(os.path.relpath(sweep / run, link.parent), target_is_directory=True)


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text)[:_LONGEST].strip("_.")
