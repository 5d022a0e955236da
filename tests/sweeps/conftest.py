"""A project folder, and a stand-in for training that makes sweeps of any size instant."""

import json
from pathlib import Path

import pytest

from jaxpo.commands import train
from jaxpo.runs import folder
from jaxpo.sweeps import jobs
from tests import helpers

USER_CODE = """
import os, signal, time
from pathlib import Path

def high(completion_ids):
    return sum(i > 127 for i in completion_ids) / len(completion_ids)

def fragile(completion_ids, *, fate="lives"):
    if fate == "raises":
        raise RuntimeError("the grader is down")
    if fate == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if fate == "waits":
        Path(f"waiting-{os.getpid()}").write_text(str(sorted(os.sched_getaffinity(0))))
        while not Path("go").exists():
            time.sleep(0.05)
    return high(completion_ids)

def plain(logp, advantage, *, scale=1.0):
    return -scale * logp * advantage

def misnamed(logp, advantages): ...
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, rows_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(USER_CODE)
    helpers.write_rows(tmp_path / "held.jsonl", helpers.HELD[:2])
    helpers.write_rows(tmp_path / "test.jsonl", helpers.HELD)
    return tmp_path


class Simulator:
    """Writes run folders whose reward is `result(arguments, split)`, and lists the runs that were asked for."""

    def __init__(self):
        self.calls, self.completion = [], "text"
        self.result = lambda arguments, split: 0.5

    def __call__(self, method, options, peers=(), parts=None):
        (*_, arguments, identity), out = train.request(method, options), Path(options["out"])
        self.calls.append(arguments)
        splits = [split for split in ("eval", "test") if arguments[f"{split}_data"]]
        steps, final = arguments["steps"], {split: self.result(arguments, split) for split in ("train", *splits)}
        lines = [{"step": 0, f"{split}/reward": 0.1} for split in splits]
        costs = {"step_seconds": 2.0, "tokens": 10, "sampled_tokens": 30}
        lines += [{"step": n, "reward": final["train"] * n / steps} | costs for n in range(1, steps + 1)]
        lines += [{"step": steps, f"{split}/reward": final[split]} for split in splits]
        out.mkdir(parents=True)
        helpers.write_rows(out / folder.METRICS, lines)
        sample = {"step": steps, "split": "eval", "prompt": self.completion, "completion": self.completion}
        helpers.write_rows(out / folder.SAMPLES, [sample])
        fingerprints = {split: arguments[f"{split}_data"] for split in splits}
        record = {"format_version": 1, "arguments": arguments, "directory": str(Path.cwd()), "dependencies": {}}
        record |= {"fingerprints": fingerprints | {"model": "tiny"}, "rows": dict.fromkeys(splits, 997)}
        record |= {"identity": identity.parts}
        (out / folder.CONFIG).write_text(json.dumps(record))
        folder.mark_finished(out, steps)


@pytest.fixture
def simulator(monkeypatch):
    from jaxpo.sweeps import plots

    simulated = Simulator()
    simulated.draw_all = plots.draw_all
    monkeypatch.setattr(train, "train_among", simulated)
    monkeypatch.setattr(jobs.gc, "collect", lambda: None)
    monkeypatch.setattr(plots, "draw_all", lambda analysis: {})
    return simulated


@pytest.fixture
def with_plots(simulator, monkeypatch):
    from jaxpo.sweeps import plots

    monkeypatch.setattr(plots, "draw_all", simulator.draw_all)
