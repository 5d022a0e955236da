"""Inside the sandbox: load one program, then run its tests. It imports next to nothing, to start fast."""

import marshal
import os
import resource
import signal
import sys


class _OutOfTime(BaseException):
    pass


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _same(got: object, expected: object) -> None:
    """An object that equals everything equals nothing that a test asks for."""
    if not got == expected or any(side == object() for side in (got, expected)):
        raise AssertionError(f"got {got!r:.200}")


def main() -> None:
    program, checks, secret, seconds, memory, output = marshal.loads(sys.stdin.buffer.read())
    verdicts, write, encode = os.dup(2), os.write, str.encode
    os.dup2(1, 2)
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: output, resource.RLIMIT_NOFILE: 64}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGALRM, _interrupt)
    namespace: dict[str, object] = {"__name__": "solution"}
    for number, code in enumerate((program, *map(marshal.loads, checks))):
        problem = ""
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            namespace["__same__"] = _same
            exec(code, namespace)
            sys.stdout.flush()
        except _OutOfTime:
            problem = "it ran out of time"
        except BaseException as error:
            problem = f"{type(error).__name__}: {error!s:.300}".removesuffix(": ")
        signal.setitimer(signal.ITIMER_REAL, 0)
        write(verdicts, encode(f"\n{secret} {number} {' '.join(problem.split())}\n", errors="replace"))
        if problem == "it ran out of time" or (problem and not number):
            break
    os._exit(0)


if __name__ == "__main__":
    main()
