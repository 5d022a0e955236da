"""Run a program against checks in bubblewrap: one process, no network, and none of the user's files."""

import contextlib
import errno
import marshal
import os
import platform
import re
import secrets
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxpo.errors import Unavailable

_GRADER = Path(__file__).with_name("grader.py").read_text()
_OUTPUT_BYTES, _SCRATCH_BYTES = 2**20, 2**24
_SECONDS_TO_START = 5
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
_AUDIT_CODES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The number of each system call on those machines, where it exists.
_CALLS = {
    "add_key": (248, 217),
    "chmod": (90, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fork": (57, None),
    "fsetxattr": (190, 7),
    "io_uring_setup": (425, 425),
    "keyctl": (250, 219),
    "lsetxattr": (189, 6),
    "memfd_create": (319, 279),
    "msgget": (68, 186),
    "pidfd_getfd": (438, 438),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "request_key": (249, 218),
    "semget": (64, 190),
    "setxattr": (188, 5),
    "setxattrat": (463, 463),
    "shmget": (29, 194),
    "socket": (41, 198),
    "unshare": (272, 97),
    "vfork": (58, None),
}
# New processes and shared memory. A resource limit on processes would not bind root.
_DENIED_CALLS = ("fork", "vfork", "clone", "clone3", "unshare", "shmget", "msgget")
# The files in the sandbox's /dev are the machine's own, and root could change who may use them.
_DENIED_TO_ROOT = ("chmod", "fchmod", "fchmodat", "fchmodat2", "setxattr", "lsetxattr", "fsetxattr", "setxattrat")
_VSOCK = 40  # a virtual machine's line to its host, which a network namespace does not cut


class Limits(NamedTuple):
    seconds: float  # for loading the program, and for each check
    megabytes: int
    sandboxed: bool = True


def grade(program: str, checks: Sequence[bytes], limits: Limits) -> list[str]:
    """What went wrong in loading the program and then in each marshalled check, or "" where nothing did.

    A verdict counts only with this call's secret, so exiting early or printing passes nothing.
    """
    secret = secrets.token_hex(16)
    job = marshal.dumps((program, tuple(checks), secret, limits.seconds, limits.megabytes * 2**20, _OUTPUT_BYTES))
    # Not pipes: the limit on a file's size then bounds what the program can print.
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as verdicts:
        is_late = _run(job, printed, verdicts, limits, _SECONDS_TO_START + limits.seconds * (1 + len(checks)))
        verdicts.seek(0)
        text = verdicts.read(_OUTPUT_BYTES).decode(errors="replace")
    found = {int(number): problem for number, problem in re.findall(rf"^{secret} (\d+) (.*)$", text, re.MULTILINE)}
    missing = "the program ended early"
    if is_late:
        missing = "it ran out of time"
    elif not found and text.strip():
        missing = text.strip()[:200]
    # Addresses differ from run to run, and a resume must see the same text.
    return [re.sub(r" at 0x[0-9a-f]+", "", found.get(number, missing)) for number in range(1 + len(checks))]


def is_installed() -> bool:
    return bool(shutil.which("bwrap")) and platform.machine() in _AUDIT_CODES


def require_working(limits: Limits) -> None:
    advice = "To run the model's programs with your own rights and files instead, pass --env.sandbox false."
    if limits.sandboxed and not is_installed():
        raise Unavailable(f"Programs run in a sandbox, which needs Linux and the package bubblewrap. {advice}")
    if problem := grade("import collections, math, re", [], limits._replace(seconds=_SECONDS_TO_START))[0]:
        about = "The sandbox, which needs bubblewrap 0.7 and user namespaces," if limits.sandboxed else "Python"
        raise Unavailable(
            f"{about} cannot run a program in {limits.megabytes} MB: {problem}. {advice * limits.sandboxed}"
        )


def _run(job: bytes, printed: IO[bytes], verdicts: IO[bytes], limits: Limits, seconds: float) -> bool:
    """Whether it had to be killed."""
    with sandboxed_python(_GRADER, limits.sandboxed, stdout=printed, stderr=verdicts) as process:
        try:
            process.communicate(job, seconds)
            return False
        except subprocess.TimeoutExpired:
            return True


def require_sandbox(megabytes: int, sandbox: bool = True) -> None:
    """Refuse to go on, saying what to install, unless `sandboxed_python` can run a program in this much memory."""
    require_working(Limits(_SECONDS_TO_START, megabytes, sandbox))


@contextlib.contextmanager
def sandboxed_python(script: str, sandbox: bool = True, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that runs this source with the standard library alone, and is killed on leaving.

    It leads its own process group, and must set its own limits. Its standard input and output are pipes, unless
    `streams` gives `Popen` others.
    """
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL} | streams
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    command, folder, kept = [str(python), "-S", "-B", "-P", "-c", script], None, list[int]()
    with contextlib.ExitStack() as held:
        if sandbox:
            rules = held.enter_context(call_filter(_DENIED_CALLS + (_DENIED_TO_ROOT if os.getuid() == 0 else ())))
            kept = [rules.fileno()]
            command = [*_walls(python), "--seccomp", str(rules.fileno()), *command]
        else:
            folder = held.enter_context(tempfile.TemporaryDirectory())
        process = subprocess.Popen(
            command, cwd=folder, env=_ENVIRONMENT, pass_fds=kept, start_new_session=True, **streams
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()


def _walls(python: Path) -> list[str]:
    """The system's libraries and Python's own are all that can be read, and /tmp is a small folder in memory."""
    own = (python, sysconfig.get_path("stdlib"), *Path(sys.base_prefix, "lib").glob("*.so*"))
    shown = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", *map(str, own)]
    packages = Path(sysconfig.get_path("stdlib"), "site-packages")
    return [
        *(str(shutil.which("bwrap")), "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"),
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *(("--tmpfs", str(packages), "--remount-ro", str(packages)) if packages.is_dir() else ()),
        *("--dev", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *("--remount-ro", "/dev", "--remount-ro", "/"),
    ]


@contextlib.contextmanager
def call_filter(denied: Sequence[str]) -> Iterator[IO[bytes]]:
    """A file for `--seccomp`, with a program that refuses these system calls."""
    column = list(_AUDIT_CODES).index(platform.machine())
    numbers = {name: on_each[column] for name, on_each in _CALLS.items()}
    load, if_equal, if_at_least, finish, other_abi = 0x20, 0x15, 0x35, 0x06, 0x40000000
    allow, refuse = (finish, 0, 0, 0x7FFF0000), (finish, 0, 0, 0x50000 | errno.EPERM)
    program: list[tuple[int, int, int, int | None]] = [
        *((load, 0, 0, 4), (if_equal, 1, 0, _AUDIT_CODES[platform.machine()]), refuse),
        *((load, 0, 0, 0), (if_at_least, 0, 1, other_abi), refuse),
    ]
    for name in denied:
        if numbers[name] is not None:
            program += [(if_equal, 0, 1, numbers[name]), refuse]
    program += [(if_equal, 0, 3, numbers["socket"]), (load, 0, 0, 16), (if_equal, 0, 1, _VSOCK), refuse, allow]
    with tempfile.TemporaryFile(buffering=0) as rules:
        rules.write(b"".join(struct.pack("HBBI", *step) for step in program))
        rules.seek(0)
        yield rules
