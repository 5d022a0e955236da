"""The `jaxpo` command's process."""

import contextlib
import io
import os
import sys
from pathlib import Path

from jaxpo.cli import main

_HUGE_PAGES = "glibc.malloc.hugetlb"
_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _restart_with_huge_pages() -> None:
    """XLA on a CPU takes fresh memory for every call, and pays for a fault on each of its pages.

    Where Linux gives large pages only on request, glibc can make the request, but it reads the setting only at start.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    with contextlib.suppress(OSError):
        if _HUGE_PAGES not in tunables and "[madvise]" in _KERNEL_SETTING.read_text():
            environment = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def start() -> None:
    if sys.argv[1:2] in (["train"], ["eval"], ["sweep"]):
        _restart_with_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # rows may hold characters that the output's encoding lacks
    sys.exit(main())


if __name__ == "__main__":
    start()
