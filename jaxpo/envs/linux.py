"""A throwaway Linux system in bubblewrap, with a shell: no network, and none of the user's files."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from jaxpo.devices import platform
from jaxpo.envs import sandbox
from jaxpo.errors import InputError, Unavailable, full_disk_explained
from jaxpo.identity.files import digest

_PROCESSES, _PROCESS_BYTES, _SCRATCH_BYTES, _OUTPUT_BYTES = 64, 2**28, 2**27, 2**16
_SECONDS_TO_START = 30
_NOBODY = 65534
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What root needs over its own files. They hold only inside the sandbox's user namespace.
_CAPABILITIES = ("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_SETGID", "CAP_SETUID")
# Memory that no limit on a process counts, the user's keyrings, and ways into other processes.
_DENIED_CALLS = (
    *("unshare", "shmget", "msgget", "semget", "memfd_create", "io_uring_setup"),
    *("add_key", "request_key", "keyctl", "ptrace", "process_vm_writev", "pidfd_getfd"),
)
_NEEDS = "The sandbox needs Linux 5.14 with user namespaces, and bubblewrap 0.11"


class Terminal:
    """A running `Linux`. A call that runs out of time raises `TimeoutError`, and the system is then of no more use."""

    def __init__(self, init: socket.socket, shell: socket.socket, shell_descriptor: int) -> None:
        self._init, self._shell, self._descriptor = init, shell, shell_descriptor
        self._has_shell, self._shell_mark = False, secrets.token_hex(16)

    def run(self, *words: str, seconds: float) -> tuple[int, str]:
        """The exit status and standard output of a program, which starts in `/` and shares nothing with the shell."""
        mark = secrets.token_hex(16)
        # In the background, so that process 1 is always reading, and ends the system when jaxpo goes away.
        line = f"{{ {shlex.join(words)} </dev/null {self._descriptor}>&-; echo {mark} $?; }} 2>/dev/null &\n"
        return _exchange(self._init, line, mark, seconds)

    def type(self, command: str, *, seconds: float) -> str:
        """What a command prints in root's login shell, which keeps its variables and its working folder."""
        own, mark = self._descriptor, self._shell_mark
        if not self._has_shell:
            self._has_shell = True
            # A command may end the shell. The loop then prints the mark in its place, and starts another.
            loop = f"while :; do bash --noediting --login -i +H <&{own} {own}>&-; echo {mark} 0; done"
            self._init.sendall(f"{loop} 2>/dev/null | cat >&{own} &\n".encode())  # /dev/stdout cannot be a socket
            self.type(":", seconds=seconds)  # takes up what the shell prints as it starts
        line = f"\\builtin eval {shlex.quote(command)} </dev/null 2>&1; \\builtin echo {mark} 0\n"
        return _exchange(self._shell, line, mark, seconds)[1]


class Linux:
    """A root file system from a tar file, such as `docker export` writes. It must have bash.

    Attributes:
        folder: A folder in jaxpo's cache that belongs to this image. The image is unpacked in its `root`.
    """

    def __init__(self, image: Path) -> None:
        if not sandbox.is_installed():
            raise Unavailable(f"{_NEEDS}, which is not installed.")
        self.folder = platform.cache_folder() / "linux" / digest(image)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not (self.folder / "root").exists():
                _unpack(image, self.folder / "root")
        with self.booted():
            pass

    @contextlib.contextmanager
    def booted(self) -> Iterator[Terminal]:
        """A fresh copy, in which you are root and the only user. Its files and processes end with the block."""
        with contextlib.ExitStack() as held:
            # Sockets, because a process could open another's pipe through /proc.
            init, its_init, shell, its_shell = map(held.enter_context, (*socket.socketpair(), *socket.socketpair()))
            rules = held.enter_context(sandbox.call_filter(_DENIED_CALLS))
            errors = held.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [*_outer_walls(self.folder / "root"), *_inner_walls(rules.fileno())],
                stdin=its_init.fileno(),
                stdout=its_init.fileno(),
                stderr=errors,
                env={"PATH": _PATH},
                pass_fds=(rules.fileno(), its_shell.fileno()),
                start_new_session=True,
            )
            held.callback(process.wait)
            held.callback(os.killpg, process.pid, signal.SIGKILL)
            terminal = Terminal(init, shell, its_shell.fileno())
            its_init.close()
            its_shell.close()
            mark = secrets.token_hex(16)
            limits = f"ulimit -u {_PROCESSES} -v {_PROCESS_BYTES >> 10} -n 1024 -c 0"
            try:
                _exchange(init, f"umask 022; {limits} || exit; exec 2>&-; echo {mark} 0\n", mark, _SECONDS_TO_START)
            except ConnectionError as error:
                errors.seek(0)
                raise Unavailable(f"{_NEEDS}. It failed to start: {errors.read(300).decode().strip()}") from error
            yield terminal


def _exchange(channel: socket.socket, lines: str, mark: str, seconds: float) -> tuple[int, str]:
    """Send lines of shell, and read up to the mark and the status that they print last."""
    deadline, ending = time.monotonic() + seconds, re.compile(rf"{mark} (\d+)\n".encode())
    channel.settimeout(seconds)
    channel.sendall(lines.replace("\0", "").encode(errors="replace"))
    kept, size, recent = b"", 0, b""
    while not (found := ending.search(recent)):
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        channel.settimeout(left)
        if not (chunk := channel.recv(_OUTPUT_BYTES)):
            raise ConnectionError("the sandbox has ended")
        kept, size = kept + chunk[: _OUTPUT_BYTES - len(kept)], size + len(chunk)
        recent = recent[-2 * len(mark) :] + chunk
    return int(found[1]), kept[: size - len(recent) + found.start()].decode(errors="replace")


def _unpack(image: Path, root: Path) -> None:
    """Every file goes to the one user that the sandbox has."""

    def owned(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        if member.isdev():
            return None
        if member.islnk():  # a hard link to a file outside would give that file away
            tarfile.data_filter(member, folder)
        return tarfile.tar_filter(member, folder).replace(uid=_NOBODY, gid=_NOBODY, uname="", gname="")

    with full_disk_explained(root), tempfile.TemporaryDirectory(dir=root.parent) as partial:
        try:
            with tarfile.open(image) as archive:
                archive.extractall(Path(partial, "root"), filter=owned)
        except tarfile.TarError as error:
            raise InputError(f"{image} is not the tar file of a Linux system: {error}") from error
        Path(partial, "root").rename(root)


def _outer_walls(root: Path) -> list[str]:
    """Makes a scratch space of a fixed size, which the inner sandbox's overlay cannot do for itself.

    The machine's own root becomes nobody here: no limit on processes binds root, and it owns the files in /dev.
    """
    leave_root = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"] if os.getuid() == 0 else []
    return [
        *(str(shutil.which("bwrap")), "--die-with-parent", "--dev-bind", "/", "/", "--dev", "/dev", "--chdir", "/"),
        *(
            "--ro-bind",
            str(root),
            "/dev/lower",
            "--perms",
            "0777",
            "--size",
            str(_SCRATCH_BYTES),
            "--tmpfs",
            "/dev/new",
        ),
        *leave_root,
        *("sh", "-c", 'mkdir -m 755 /dev/new/upper /dev/new/work && exec "$@"', "sh"),
    ]


def _inner_walls(rules: int) -> list[str]:
    return [
        *(str(shutil.which("bwrap")), "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
        *("--uid", "0", "--gid", "0", "--hostname", "sandbox", "--cap-drop", "ALL", "--seccomp", str(rules)),
        *(word for name in _CAPABILITIES for word in ("--cap-add", name)),
        *("--overlay-src", "/dev/lower", "--overlay", "/dev/new/upper", "/dev/new/work", "/"),
        *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--chdir", "/", "--setenv", "HOME", "/root"),
        *("--tmpfs", "/proc/tty", "--remount-ro", "/proc/tty"),  # which cannot be read, and would make `find /` fail
        *("--as-pid-1", "bash", "--norc", "-s"),
    ]
