import collections
import io
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from jaxpo import InputError, codec, envs
from jaxpo.benchmarks import agentbench, agentbench_os
from jaxpo.errors import Unavailable
from tests import helpers
from tests.benchmarks.fixtures import agentbench as fixture

SPLITS = ("train", "validation", "test")
SAME = [None, {"file": "check/same.sh"}]
USABLE = [
    fixture.counting_task(7),
    {"description": "What is $x?", "start": "x=41", "evaluation": {"match": "41", "example": "echo $x"}},
    {"description": "Make /made.", "evaluation": {"check": "[ -d /made ] # hush", "example": {"code": "mkdir /made"}}},
    {
        "description": "What is in /n?",
        "create": {"init": ["echo $RANDOM > /n"]},
        "evaluation": {"check": SAME, "example": "cat /n"},
    },
]
FAULTY = {
    "it needs another image": USABLE[0] | {"create": {"local": "packages"}},
    "the set-up fails": USABLE[0] | {"create": {"init": "exit 1"}},
    "an empty answer passes": USABLE[2] | {"create": {"init": "mkdir /made"}},
    "the reference fails": USABLE[3] | {"create": {"init": "echo $SRANDOM > /n"}},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    if not shutil.which("bwrap") or "--overlay" not in subprocess.getoutput("bwrap --help"):
        pytest.skip("bubblewrap 0.11 is not installed")
    folder = tmp_path_factory.mktemp("agentbench")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPO_DATA", str(folder))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        fixture.write_os_tasks(folder, [*USABLE, *FAULTY.values()])
        yield folder


@pytest.fixture(scope="module")
def world(home):
    return agentbench_os.agentbench_os(seconds=2.0)


@pytest.fixture(scope="module")
def starts(world):
    return [world.reset(row)[0] for row in agentbench_os.standard_tasks()]


def bash(world, state, commands):
    return world.step(state, f"Think: so.\nAct: bash\n```bash\n{commands}\n```")


def expert_scores(world, state):
    while True:
        state, feedback = world.step(state, world.expert(state))
        if feedback.done:
            return feedback.reward


def is_running(word):
    return word in subprocess.getoutput("cat /proc/[0-9]*/cmdline")


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it did not happen")


def test_related_tasks_share_a_split():
    chains = [{"keys": [(chain, link), (chain, link + 1)]} for link in (0, 2, 4, 1, 3) for chain in range(50)]
    splits = [agentbench.resplit(chains, split, lambda row: row["keys"]) for split in SPLITS]
    counts = [collections.Counter(row["keys"][0][0] for row in rows) for rows in splits]
    assert [set(own.values()) for own in counts] == [{5}] * 3 and sum(map(len, counts)) == 50


def test_what_is_missing_or_malformed_is_named(home, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    with pytest.raises(Unavailable, match=r"image\.tar is missing.*docker export"):
        agentbench_os.agentbench_os()
    fixture.write_os_tasks(tmp_path, [USABLE[0] | {"start": {"file": "../../data/7/own.json"}}])
    with pytest.raises(InputError, match=r"scripts/7 has no \.\./"):
        agentbench_os.rows("test")
    (tmp_path / "text.tar").write_text("not a tar file")
    with pytest.raises(InputError, match="not the tar file of a Linux system"):
        envs.Linux(tmp_path / "text.tar")
    for name, error in (("../../escaped", "not the tar file"), ("no-bash", "failed to start: .*bash")):
        with tarfile.open(tmp_path / "odd.tar", "w") as image:
            image.addfile(tarfile.TarInfo(name), io.BytesIO())
        with pytest.raises(InputError, match=error):
            envs.Linux(tmp_path / "odd.tar")


@pytest.mark.integration
def test_tasks_that_cannot_be_scored_are_left_out(world, starts):
    assert agentbench_os.why_left_out(agentbench_os.standard_tasks()) == ["", "", "", "", *FAULTY]
    assert [row["task_type"] for row in agentbench_os.rows("test")] == ["question", "question", "operation", "question"]
    answers = ("Act: answer(7)", "Act: answer(8)", "Act: finish\nAct: Answer( 7 )", "7")
    feedback = [world.step(starts[0], answer)[1] for answer in answers]
    assert [(one.reward, one.done) for one in feedback] == [(1, True), (0, True), (1, True), (0, False)]


@pytest.mark.integration
def test_a_shell_keeps_its_state_and_a_step_leaves_the_old_one(world, starts):
    moved = bash(world, starts[2], "mkdir /made; cd /made\nx='hi!'; chmod 000 .")[0]
    moved = codec.from_bytes(codec.to_bytes(bash(world, moved, "echo 'unclosed")[0]))
    assert bash(world, moved, "echo $x $PWD > /dev/stderr; ls")[1].text == "Output:\nhi! /made\n"
    assert bash(world, starts[2], "[ -d /made ] && echo there; cat")[1].text == "Nothing was printed."
    left = bash(world, moved, "exit 3")[0]
    assert bash(world, left, "echo $x $PWD; ls -d /made")[1].text == "Output:\n/\n/made\n"
    assert [world.step(state, "Act: finish")[1].reward for state in (starts[2], moved, left)] == [0, 1, 1]


@pytest.mark.integration
def test_the_sandbox_has_nothing_of_the_users_or_of_the_data(world, starts, home, monkeypatch):
    monkeypatch.setenv("MY_SETTING", "hush")
    looks = f"ls -d {home} {Path(__file__)} 2>/dev/null; env | grep hush; grep -c : /proc/net/dev"
    looks += "; grep -ls 'hus[h]$' /proc/[0-9]*/{cmdline,environ} /tmp/* /root/*"
    assert bash(world, starts[2], looks)[1].text == "Output:\n1\n"  # the one interface is its own loopback
    assert bash(world, starts[0], "[ -O /dev/null ] && echo owner")[1].text == "Nothing was printed."
    wrecked = bash(world, starts[0], "rm -rf /bin /usr /list7")[0]
    assert world.step(wrecked, "Act: answer(7)")[1].reward == 0 and expert_scores(world, starts[0]) == 1


@pytest.mark.integration
def test_time_output_memory_files_and_processes_are_bounded(world, starts):
    state, feedback = bash(world, starts[2], "mkdir /made; yes")
    assert "within 2 seconds" in feedback.text and state == starts[2]
    assert bash(world, state, "yes | head -n 500000")[1].text == "Output:\n" + "y\n" * 390 + "\n[the rest is cut off]"
    with envs.Linux(agentbench_os._image()).booted() as terminal:
        assert "memory exhausted" in terminal.type("head -c 400M /dev/zero | tail -n 1 | wc -c", seconds=60)
        assert "No space left" in terminal.type("head -c 200M /dev/zero > /big; rm /big", seconds=60)
        count = terminal.type("for i in {1..50}; do sleep 60 & done 2>/dev/null; echo started", seconds=60)
        assert count.endswith("started\n")
        with pytest.raises(TimeoutError):  # bash waits for a process to end, and tries again
            terminal.type("for i in {1..50}; do sleep 60 & done", seconds=1)


@pytest.mark.slow
def test_a_system_ends_when_its_run_is_killed(world):
    seconds = f"900.{secrets.randbelow(10**12)}"
    code = f"""
import jaxpo, pathlib
with jaxpo.envs.Linux(pathlib.Path({str(agentbench_os._image())!r})).booted() as terminal:
    terminal.run("sleep", input(), seconds=900)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, text=True) as run:
        print(seconds, file=run.stdin, flush=True)
        wait_for(lambda: is_running(seconds))
        run.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_running(seconds))


@pytest.mark.slow
def test_the_real_tasks(home, tmp_path, monkeypatch):
    helpers.public_data("agentbench/os_interaction")
    if not os.environ.get("JAXPO_TEST_IMAGE"):
        pytest.skip("JAXPO_TEST_IMAGE does not name a Linux image")
    fixture.write_fixture(tmp_path)
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    tasks, world = agentbench_os.standard_tasks(), agentbench_os.agentbench_os()
    faults = dict(zip((task["name"] for task in tasks), agentbench_os.why_left_out(tasks), strict=True))
    print({name: fault for name, fault in faults.items() if fault})
    print([len(agentbench_os.resplit_rows(split)) for split in SPLITS])
    rows = agentbench_os.rows("test")
    assert len(tasks) == 144 and len(rows) >= 124
    # These ask for the newest of files written at once, or for the machine's memory in use, and may pass by luck.
    failed = {row["name"] for row in rows if not expert_scores(world, world.reset(row)[0])}
    assert failed <= {"4/N225/0", "7/bootstrap/6", "7/bootstrap/18"}
    assert not any(world.step(world.reset(row)[0], "Act: answer()")[1].reward for row in rows)
