"""Inside the sandbox: run one program on each input that arrives, and send back what it gave.

A message is its length in eight bytes, and then its bytes. A reply starts with `=` for a result, or `!` for an error.
The expected outputs never enter this process, so a program gains nothing by tampering with it.
"""

import gc
import json
import os
import resource
import sys
import threading
from collections.abc import Callable
from typing import Any

# The benchmark gives every program these, with the later names hiding the earlier ones.
_STARRED = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys"
_STARRED += " json builtins typing"
_BY_NAME = _STARRED.removesuffix(" builtins typing")
_DEEPEST, _MOST_DIGITS, _MOST_FILES = 50_000, 50_000, 16


def _namespace(name: str) -> dict[str, Any]:
    namespace = {"__name__": name, "quit": sys.exit}
    exec("".join(f"from {module} import *\n" for module in _STARRED.split()), namespace)
    exec(f"import {', '.join(_BY_NAME.split())}", namespace)
    return namespace


def _redirect(given: bytes) -> None:
    """Real files, so that `open(0)` and `sys.stdin.buffer` work. The program may have closed the last ones."""
    for number, content in enumerate((given, b"", b"")):
        if (file := os.memfd_create("stream")) != number:
            os.dup2(file, number)
            os.close(file)
        os.pwrite(number, content, 0)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # type: ignore[misc]  # noqa: SIM115


def _as_script(program: str) -> Callable[[bytes], bytes]:
    code = compile(program, "<program>", "exec")

    def run(given: bytes) -> bytes:
        _redirect(given)
        namespace, stream, printed = _namespace("__main__"), sys.stdout, os.dup(1)
        try:
            exec(code, namespace)
        except SystemExit:
            pass
        finally:
            _let_go(namespace, (sys.stdout, stream))
            output = os.pread(printed, os.fstat(printed).st_size, 0)
            os.close(printed)
        return output

    return run


def _let_go(namespace: dict[str, Any], streams: tuple[Any, ...]) -> None:
    """As Python does at its exit. A file that lived on could close the next test's input."""
    for stream in streams:
        if not stream.closed:
            stream.flush()
    namespace.clear()
    gc.collect()


def _as_function(program: str, name: str) -> Callable[[bytes], bytes]:
    namespace = _namespace("solution")
    exec(compile(program, "<program>", "exec"), namespace)
    function = getattr(namespace["Solution"](), name) if "Solution" in namespace else eval(name, namespace)

    def run(given: bytes) -> bytes:
        _redirect(b"")
        result = function(*map(json.loads, given.split(b"\n")))
        result = list(result) if isinstance(result, tuple) else result
        text = json.dumps(result, default=repr)
        # The benchmark compares with ==, by which an inner tuple or a set is not the list that JSON would make of it.
        return (text if json.loads(text) == result else f"{result!r} ({type(result).__name__})").encode()

    return run


def main() -> None:
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115, PTH123

    def receive() -> bytes:
        if not (length := requests.read(8)):
            os._exit(0)
        return requests.read(int.from_bytes(length))

    def send(message: bytes) -> None:
        replies.write(len(message).to_bytes(8))
        replies.write(message)
        replies.flush()

    def failure(error: BaseException) -> bytes:
        return f"!{type(error).__name__}: {error!s:.300}".encode(errors="replace")

    program, function, memory, longest = json.loads(receive())
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: longest, resource.RLIMIT_NOFILE: _MOST_FILES}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))
    sys.setrecursionlimit(_DEEPEST)
    sys.set_int_max_str_digits(_MOST_DIGITS)
    # The sandbox allows no threads. Contest programs start one only to recurse deeply, so it runs in place.
    threading.Thread.start = lambda self: self.run()  # type: ignore[method-assign]
    threading.Thread.join = lambda self, timeout=None: None  # type: ignore[method-assign]
    _redirect(b"")
    _namespace("")
    gc.freeze()
    send(b"=")
    try:
        run = _as_script(program) if function is None else _as_function(program, function)
    except BaseException as error:
        send(failure(error))
        os._exit(0)
    send(b"=")
    while True:
        given = receive()
        try:
            send(b"=" + run(given))
        except BaseException as error:
            send(failure(error))


if __name__ == "__main__":
    main()
