"""AgentBench's operating-system tasks (arXiv 2308.03688): answer a question or make a change, in a shell.

A state is the commands so far. Each step boots a fresh system, sets the task up and replays them.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo import Environment, Feedback, InputError
from jaxpo.benchmarks import agentbench, files
from jaxpo.data import Row, column
from jaxpo.envs import Linux, Terminal
from jaxpo.errors import require
from jaxpo.usercode import Function

logger = logging.getLogger("jaxpo")

_IMAGE = (
    "It is a Linux system's files, with bash and python3. In AgentBench's folder, run: docker build -t agentbench -f "
    "data/os_interaction/res/dockerfiles/default . && docker export $(docker create agentbench) > image.tar "
    "Without Docker, run: mmdebstrap --variant=minbase --include=python3,procps bookworm image.tar"
)
_HOW = """\
You are working in a Linux shell. End each reply with one of three actions. You may reason first, after "Think:".

To run commands, which get no input, and see what they print:
Act: bash
```bash
ls /etc
```

To answer a question, with the bare value and no sentence around it:
Act: answer(VALUE)

To say that the change you were asked for is made:
Act: finish"""
_LONGEST_OUTPUT, _CUT_TO = 800, 780
_SECONDS, _SCRIPT_SECONDS = 10.0, 60.0
_MOST_THREADS = 16
_TRIALS = 2
_RULE_VERSION = 1  # raise it when a change here could alter which tasks are usable

Words = tuple[str, ...]


class ShellTask(NamedTuple):
    setup: tuple[Words, ...]
    start: str  # typed into the agent's shell before the agent's turn
    match: Mapping[str, Any] | None  # `answer` or `regex`, and `strip`
    checks: tuple[Words, ...]  # each is given the answer, and what the checks before it printed
    solution: str | None
    commands: Words = ()
    printed: str = ""  # by the last of them


def rows(split: str) -> list[Row]:
    """AgentBench's own split: its 144 standard tasks are the test, and it has a file of tasks for training."""
    if split == "test":
        return _usable(standard_tasks(), split)
    path = agentbench.downloaded("os_interaction/train_0317/training.json", "agentbench-os-resplit")
    training = _tasks_in(path, agentbench.downloaded("os_interaction/scripts") / "7", "training")
    return _usable(agentbench.training_split(training, standard_tasks(), split, _keys), split)


def resplit_rows(split: str) -> list[Row]:
    """The standard tasks alone, divided into three splits."""
    return _usable(agentbench.resplit(standard_tasks(), split, _keys), split)


def agentbench_os(*, turns: int = 8, seconds: float = _SECONDS) -> Environment:
    """Do one of AgentBench's operating-system tasks in a sandbox. Passing its check earns 1.

    Args:
        seconds: The time limit of an action's commands. Those that exceed it are undone.
    """
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    linux = Linux(image := _image())

    def step(task: ShellTask, action: str) -> tuple[ShellTask, Feedback]:
        return _step(linux, task, action, seconds)

    # Every command and script ends by its own limit, so a step needs next to none.
    return Environment(_reset, step, turns, _expert, threads=_threads(), seconds=3600.0, version=files.version(image))


def standard_tasks() -> list[Row]:
    data, scripts = (agentbench.downloaded(f"os_interaction/{name}") for name in ("data", "scripts"))
    tasks: list[Row] = []
    for path in sorted(data.glob("[1-7]/*.json")):
        tasks += _tasks_in(path, scripts / path.parent.name, f"{path.parent.name}/{path.stem}")
    require(tasks, f"{data} has none of AgentBench's tasks, which are in 1/ to 7/.")
    return tasks


def why_left_out(tasks: Sequence[Row]) -> list[str]:
    """For each task, why it cannot be scored in this image, or "". Each is tried once, and the result is kept."""
    linux = Linux(_image())
    (folder := linux.folder / "agentbench").mkdir(exist_ok=True)

    def kept(row: Row) -> str:
        path = folder / hashlib.sha256(json.dumps([_RULE_VERSION, row]).encode()).hexdigest()[:32]
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=folder) as partial, contextlib.suppress(FileExistsError):
                print(_fault(linux, row), end="", file=partial, flush=True)
                path.hardlink_to(partial.name)  # of two processes that try it at once, both keep the first result
        return path.read_text()

    with ThreadPoolExecutor(_threads()) as pool:
        return list(pool.map(kept, tasks))


def _usable(tasks: Sequence[Row], split: str) -> list[Row]:
    usable = [task for task, fault in zip(tasks, why_left_out(tasks), strict=True) if not fault]
    if len(usable) < len(tasks):
        about = "AgentBench-OS leaves out %d of its %d %s tasks, which cannot be scored in the sandbox."
        logger.info(about, len(tasks) - len(usable), len(tasks), split)
    return usable


def _fault(linux: Linux, row: Row) -> str:
    if row["image"] != "default":
        return "it needs another image"
    try:
        if any(_step(linux, _reset(row)[0], action, _SECONDS)[1].reward for action in ("Act: finish", "Act: answer()")):
            return "an empty answer passes"
        # The answer is found in one system and checked in another, so a set-up that is random fails here too.
        for _ in range(_TRIALS):
            task, feedback = _step(linux, task := _reset(row)[0], _expert(task), _SECONDS)
            if not feedback.done:
                task, feedback = _step(linux, task, _expert(task), _SECONDS)
            if not feedback.reward:
                return "the reference fails"
    except _SetUpFailed:
        return "the set-up fails"
    return ""


class _SetUpFailed(InputError):
    pass


def _reset(row: Row) -> tuple[ShellTask, list[dict[str, str]]]:
    names = ("description", "setup", "start", "match", "checks", "reference")
    description, setup, start, match, checks, solution = (column(row, name, "--env agentbench_os") for name in names)
    task = ShellTask(tuple(map(tuple, setup)), start, match, tuple(map(tuple, checks)), solution)
    return task, [{"role": "user", "content": f"{_HOW}\n\nThe task: {description}"}]


def _step(linux: Linux, task: ShellTask, action: str, seconds: float) -> tuple[ShellTask, Feedback]:
    kind, content = _parsed(action)
    if kind is None:
        return task, Feedback(
            'End with "Act: bash" and a bash block, "Act: answer(...)" or "Act: finish".', valid=False
        )
    if kind == "answer" and task.match is not None:
        return task, Feedback(reward=float(_matches(content, task.match)), done=True)
    with linux.booted() as terminal:
        _set_up(terminal, task)
        try:
            for command in task.commands:
                terminal.type(command, seconds=3 * seconds)  # more, because it may have been close to the limit
            if kind == "answer":
                return task, Feedback(reward=float(_passes(terminal, task.checks, content)), done=True)
            printed = terminal.type(content, seconds=seconds)
        except (TimeoutError, ConnectionError):
            stopped = f"The commands did not return within {seconds:g} seconds, and what they did was undone."
            return task, Feedback(done=True) if kind == "answer" else Feedback(stopped)
    if len(printed) > _LONGEST_OUTPUT:
        printed = f"{printed[:_CUT_TO]}\n[the rest is cut off]"
    task = task._replace(commands=(*task.commands, content), printed=printed)
    return task, Feedback(f"Output:\n{printed}" if printed else "Nothing was printed.")


def _parsed(action: str) -> tuple[str | None, str]:
    """The last action that can be read. As in AgentBench, the checks see `finish` as the answer "None"."""
    for act in reversed(re.findall(r"Act:\s*(.+)", action)):
        if act.lower().startswith("bash") and (blocks := re.findall(r"```bash\n(.*?)\n```", action, re.DOTALL)):
            return "bash", "\n\n".join(blocks)
        if act.lower().startswith("finish"):
            return "answer", "None"
        if answer := re.match(r"answer.*?\((.*)\)", act, re.IGNORECASE):
            return "answer", answer[1]
    return None, ""


def _set_up(terminal: Terminal, task: ShellTask) -> None:
    try:
        for words in task.setup:
            if status := terminal.run(*words, seconds=_SCRIPT_SECONDS)[0]:
                raise _SetUpFailed(f"the task's set-up ended with status {status}.")
        if task.start:
            terminal.type(task.start, seconds=_SCRIPT_SECONDS)
    except (TimeoutError, ConnectionError) as error:
        raise _SetUpFailed("the task's set-up did not finish.") from error


def _matches(answer: str, match: Mapping[str, Any]) -> bool:
    if match.get("strip"):
        answer = answer.strip()
    return answer == match["answer"] if "answer" in match else bool(re.search(match["regex"], answer))


def _passes(terminal: Terminal, checks: Sequence[Words], answer: str) -> bool:
    given = [answer]
    for words in checks:
        status, printed = terminal.run(*words, *given, seconds=_SCRIPT_SECONDS)
        if status:
            return False
        given.append(printed)
    return True


def _expert(task: ShellTask) -> str:
    if task.solution is None:
        return f"Act: answer({(task.match or {}).get('answer', '')})"
    if not task.commands:
        commands = task.solution.removeprefix("source ~/.bashrc;").strip()  # the login shell has done that already
        return f"Act: bash\n```bash\n{commands}\n```"
    last_line = task.printed.strip().rpartition("\n")[2].strip()
    return f"Act: answer({last_line})" if last_line else "Act: finish"


def _tasks_in(path: Path, scripts: Path, name: str) -> Iterator[Row]:
    try:
        items = json.loads(path.read_bytes())
        for number, item in enumerate(items if isinstance(items, list) else [items]):
            yield {"name": f"{name}/{number}", **_task(item, scripts)}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a file of AgentBench's OS tasks: {error!r}.") from error


def _task(item: Mapping[str, Any], scripts: Path) -> Row:
    def code(script: Any) -> str:
        if isinstance(script, str):
            return script
        if "file" not in script:
            return script["code"]
        path = (scripts / script["file"]).resolve()
        require(path.is_relative_to(scripts.resolve()) and path.is_file(), f"{scripts} has no {script['file']}.")
        return path.read_text(encoding="utf-8")

    def words(script: Any, preamble: str = "") -> list[str]:
        language = "bash" if isinstance(script, str) else script.get("language", "bash")
        require(language in ("bash", "python"), f"An OS task has a script in {language}, not in bash or python.")
        return ["bash", "-c", preamble + code(script), "--"] if language == "bash" else ["python3", "-c", code(script)]

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    create, evaluation = item["create"] if isinstance(item.get("create"), dict) else {}, item["evaluation"]
    example, match = evaluation.get("example", item.get("example")), evaluation.get("match")
    checks = listed(evaluation["check"]) if match is None else []
    return {
        "description": item["description"],
        "task_type": "question" if match is not None or None in checks else "operation",
        "image": create.get("local", "default"),
        # Seeded, so that every replay makes the same files.
        "setup": [words(script, "RANDOM=1; ") for script in listed(create.get("init", []))],
        "start": code(item.get("start", "")),
        "match": {"answer": match, "strip": True} if isinstance(match, str) else match,
        "checks": [words(example if script is None else script) for script in checks],
        "reference": None if example is None else code(example),
    }


def _keys(row: Row) -> list[Any]:
    """Tasks give each other away if they ask the same, or are solved by the same commands."""
    return [" ".join(text.lower().split()) for text in (row["description"], row["reference"]) if text]


def _image() -> Path:
    return files.downloaded("agentbench/os_interaction/image.tar", _IMAGE)


def _threads() -> int:
    return min(os.cpu_count() or 1, _MOST_THREADS)


SETS: dict[str, Function] = {"agentbench-os": rows, "agentbench-os-resplit": resplit_rows}
ENVIRONMENTS: dict[str, Function] = {"agentbench_os": agentbench_os}
