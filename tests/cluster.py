"""Real processes that train together on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxpo.runs import rescue
from tests import helpers

ROOT = Path(__file__).parent.parent
ONE = jnp.ones(())  # a user's file may compute when it is imported, which must not stop the hosts from connecting


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Hosts:
    """Each has `devices` simulated devices, and prints to a file of its own."""

    def __init__(self, folder, method, options, count=2, devices=1, changes=(), environment=()):
        self.logs, self.processes, port = [folder / f"host{host}.log" for host in range(count)], [], free_port()
        for host, (log, present) in enumerate(zip(self.logs, np.broadcast_to(devices, count), strict=True)):
            place = {"hosts": count, "host_id": host, "coordinator": f"127.0.0.1:{port}"} if count > 1 else {}
            own = options | place | dict(changes).get(host, {})
            command = [sys.executable, "-m", "jaxpo", "train", method, *helpers.flags(own)]
            variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(present), "HOST": str(host)} | dict(environment)
            with log.open("w") as file:
                self.processes.append(subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=file))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        return [log.read_text() for log in self.logs]

    def wait(self, seconds=300):
        return [process.wait(seconds) for process in self.processes]

    def wait_for(self, condition):
        while not condition():
            assert all(process.poll() is None for process in self.processes), self.output
            time.sleep(0.01)


def train(folder, method, options, **layout):
    with Hosts(folder, method, options, **layout) as hosts:
        assert set(hosts.wait()) == {0}, "\n".join(hosts.output)
    return hosts.output


def noted(completion_ids, prompt):
    """A reward that notes which host was asked about which prompt."""
    if "NOTES" in os.environ:
        with (Path(os.environ["NOTES"]) / os.environ["HOST"]).open("a") as file:
            print(prompt, file=file)
    return helpers.high_bytes(completion_ids)


def is_cut_short(completion_ids):
    """As if a scheduler had ended the process that grades, along with its parent, in the first call."""
    if not (note := Path(os.environ["NOTES"])).exists():
        note.touch()
        rescue.GRACE = 600  # so that the step, which is still compiling, may end
        signal.raise_signal(signal.SIGTERM)
        return 0.0
    return 1.0


def fails_on_the_second_host(completion_ids):
    return float(ONE) / (1 - int(os.environ["HOST"]))
