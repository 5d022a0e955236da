"""A MySQL server of this process's own, on a private socket. It ends when the process does, however that ends."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxpo.errors import Unavailable, missing_extra

_INSTALL = "Install it, as with `conda install -c conda-forge mysql-server=8`, and put its mysqld on PATH."
_SECONDS_TO_START = 120
_OPTIONS = (
    *("--skip-networking", "--mysqlx=OFF", "--secure-file-priv=NULL", "--local-infile=OFF", "--event-scheduler=OFF"),
    *("--global-connection-memory-tracking=ON", "--connection-memory-limit=256M", "--max-allowed-packet=16M"),
    # Nothing has to survive a crash.
    *("--skip-log-bin", "--performance-schema=OFF", "--innodb-flush-method=nosync", "--innodb-doublewrite=OFF"),
    *("--innodb-flush-log-at-trx-commit=0", "--innodb-buffer-pool-size=32M", "--innodb-stats-persistent=OFF"),
)
# Its input closes when jaxpo ends, even by SIGKILL. It then ends the server's process group and removes its folder.
_KEEPER = 'read -r _; kill -KILL "-$1" 2>/dev/null; rm -rf "$2" 2>/dev/null || { sleep 1; rm -rf "$2"; }'
# No FILE, routines, triggers or events, and nothing outside the one database.
_RIGHTS = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, CREATE VIEW, SHOW VIEW, CREATE TEMPORARY TABLES"


class StatementError(Exception):
    """The server refused a statement, or it was stopped."""


class Session:
    def __init__(self, connection: Any, interrupt: Callable[[], object]) -> None:
        self._connection, self._interrupt = connection, interrupt

    def literal(self, row: tuple[str, ...]) -> str:
        return self._connection.escape(row)

    def execute(self, sql: str, seconds: float, characters: int = 0) -> list[tuple[Any, ...]] | None:
        """Run and commit one statement. Gives enough rows to print that many characters, or None for no result set."""
        from pymysql import MySQLError, cursors

        rows, size, failure = [], 0, None
        late = threading.Event()

        def stop() -> None:
            late.set()
            self._interrupt()

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            with self._connection.cursor(cursors.SSCursor) as cursor:  # which holds one row at a time
                cursor.execute(sql.encode(errors="replace"))
                has_rows = cursor.description is not None
                for row in cursor:
                    if size <= characters:
                        rows.append(row)
                        size += len(repr(row))
            self._connection.commit()
        except (MySQLError, UnicodeError) as error:
            failure = "Error " + ": ".join(map(str, error.args if isinstance(error, MySQLError) else [error]))
        finally:
            timer.cancel()
            timer.join()
        if late.is_set():  # an interrupted SLEEP reports no error
            failure = f"The statement was stopped after {seconds:g} seconds."
        if failure:
            raise StatementError(failure)
        return rows if has_rows else None


class Server:
    def __init__(self, program: str) -> None:
        try:
            import pymysql
        except ImportError as error:
            raise missing_extra("DBBench", "dbbench") from error
        self._pymysql, self._lock = pymysql, threading.Lock()
        version = subprocess.run([program, "--no-defaults", "--version"], capture_output=True, text=True).stdout
        if "MariaDB" in version or not (found := re.search(r"Ver (8\.\d+\.\d+)", version)):
            raise Unavailable(f"DBBench needs MySQL 8, and found {version.strip() or program}. {_INSTALL}")
        self.version = found[1]
        self.folder = Path(tempfile.mkdtemp(prefix="jaxpo-mysql-"))  # which only this user can enter
        places = {"datadir": "data", "socket": "socket", "pid-file": "pid", "tmpdir": ""}
        command = [program, "--no-defaults", *_OPTIONS, *(f"--{k}={self.folder / v}" for k, v in places.items())]
        if os.getuid() == 0:
            command.append("--user=root")
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", '"$@" --initialize-insecure && exec "$@"', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        keeper = ["sh", "-c", _KEEPER, "sh", str(self._process.pid), str(self.folder)]
        self._keeper = subprocess.Popen(keeper, stdin=subprocess.PIPE, start_new_session=True)
        atexit.register(self.stop)
        self._wait_until_ready()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._keeper.communicate()
        self._process.wait()

    @contextlib.contextmanager
    def session(self) -> Iterator["Session"]:
        """A new user in an empty database. Sessions take turns, so no other session's tables exist."""
        with self._lock, self._connection("root") as root, root.cursor() as cursor:
            cursor.execute("DROP DATABASE IF EXISTS dbbench")
            cursor.execute("CREATE DATABASE dbbench")
            cursor.execute("DROP USER IF EXISTS agent@localhost")  # which may have changed its own password
            cursor.execute("CREATE USER agent@localhost")
            cursor.execute(f"GRANT {_RIGHTS} ON dbbench.* TO agent@localhost")
            with self._connection("agent", database="dbbench") as agent:
                yield Session(agent, lambda: cursor.execute(f"KILL QUERY {agent.thread_id()}"))

    def _connection(self, user: str, **options: Any) -> Any:
        return self._pymysql.connect(unix_socket=str(self.folder / "socket"), user=user, ssl_disabled=True, **options)

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(self._pymysql.OperationalError), self._connection("root"):
                return
            time.sleep(0.1)
        errors = [line for line in (self.folder / "log").read_text().splitlines() if "[ERROR]" in line]
        self.stop()
        raise Unavailable(f"MySQL did not start: {errors[0] if errors else 'it gave no reason'}")


@functools.cache
def server() -> Server:
    """One for all the runs of a process."""
    if not (program := shutil.which("mysqld")):
        raise Unavailable(f"DBBench needs MySQL 8. {_INSTALL}")
    return Server(program)
