"""An edit to anything that the user's code reaches changes its identity, and nothing else does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.identity.parts import identify
from jaxpo.usercode import load_function
from tests import helpers

CODE = """\
import argparse, collections, dataclasses, functools, os, tempfile, json, re, time, types
from pathlib import Path
import jax, numpy as np
import neighbour
from neighbour import bonus

SCALE = 101
TABLE = {"a": [102], "set": {"x", "y", "z"}}
ARRAY = np.array([103.0])
PATTERN = re.compile("104")
SETTINGS = types.SimpleNamespace(rate=105)
LOADED = json.loads(Path(__file__).with_name("table.json").read_text())
STARTED, HERE = time.time(), Path(__file__).parent
GENERATOR = np.random.default_rng(106)
UNUSED = 201
FLAGS = argparse.Namespace(scale=119, steps=206)
CONFIG = {"run": time.strftime("%Y%m%d-%H%M%S"), "at": time.time_ns(), "weight": 120, "key": os.getenv("MY_API_KEY")}
COUNTS = collections.defaultdict(lambda: 121)


@dataclasses.dataclass(slots=True)
class Built:
    sizes: list = dataclasses.field(default_factory=lambda: [122])

    @functools.cache
    def __call__(self):
        return 123


@jax.custom_vjp
def passed(x):
    return x


passed.defvjp(lambda x: (x, None), lambda _, gradient: (124 * gradient,))


@dataclasses.dataclass
class Grader:
    level: int = 107

    @property
    def floor(self):
        return 108

    def __call__(self, completion):
        return self.level + self.floor + 109


def make(offset):
    return lambda x: x + offset


@jax.jit
def compiled(x):
    return x * 110


@functools.cache
def cached(x=111):
    return x


shifted, grader, bound = make(112), Grader(), functools.partial(cached, x=113)


def reward(completion):
    \"""Note 202.\"""
    import late  # 203

    values = [SCALE, TABLE, ARRAY, PATTERN, SETTINGS.rate, LOADED, STARTED, HERE, GENERATOR, neighbour.WEIGHT, late.K]
    values += [FLAGS.scale, CONFIG, COUNTS, Built, passed]
    return [114, values, shifted(0), grader(""), compiled(0), cached(), bound(), bonus()]


def other():
    return 204
"""
FILES = {
    "mine.py": CODE,
    "neighbour.py": "WEIGHT = 115\nIDLE = 205\nINNER = 116\n\ndef bonus():\n    return INNER\n",
    "late.py": "K = 117\n",
    "table.json": "[118]",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("neighbour", "late"):
        sys.modules.pop(name, None)


def parts_after(edit="", folder=Path()):
    sys.modules.pop("late", None)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(edit, "999") if edit else text)
    return identify(jaxpo.methods.grpo(reward=load_function(f"{folder}/mine.py:reward", {}, "reward"))).parts


@pytest.mark.parametrize("number", range(101, 125))
def test_an_edit_to_what_a_function_reaches_is_seen(number):
    assert parts_after() != parts_after(str(number))


@pytest.mark.parametrize("number", range(201, 207))
def test_an_edit_to_comments_or_to_other_code_is_not(number):
    assert parts_after() == parts_after(str(number))


def test_another_process_and_another_folder_give_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "first")
    here = parts_after()
    monkeypatch.setenv("MY_API_KEY", "second")
    (moved := tmp_path / "moved").mkdir()
    parts_after(folder=moved)
    script = "import json; from jaxpo.identity.parts import identify; import mine; "
    found = subprocess.check_output(
        [sys.executable, "-c", script + "print(json.dumps(identify(mine.reward).parts))"], cwd=moved
    )
    assert json.loads(found) == here


def test_what_the_code_changes_itself_is_no_edit():
    seen, limit = {}, [3]

    def reward(completion):
        seen[completion] = limit[0]

    with (before := identify(reward)).running():
        reward("a")
    assert identify(reward).parts == before.parts
    limit[0] = 4
    assert identify(reward).parts != before.parts


LOSS = "SIGN = {}\n\ndef loss(logp):\n    return SIGN * logp\n"
READS = "def reward(completion_ids):\n    open('log', 'a').write('x')\n    return float(open('share').read())\n"


@pytest.mark.integration
def test_a_run_goes_on_with_changed_code_only_when_asked_and_says_so(rows_file):
    def train(sign, steps, **options):
        Path("my.py").write_text(LOSS.format(sign))
        return helpers.train("sft", rows_file, "run", loss="my.py:loss", steps=steps, **options)

    train(-1, 2)
    first = json.loads(Path("run/config.json").read_text())["identity"]
    with pytest.raises(InputError, match=r"the value of SIGN has changed. It has finished"):
        train(1, 2, accept_changed_code=True)
    with pytest.raises(InputError, match=r"the value of SIGN has changed.*--accept-changed-code"):
        train(1, 3)
    train(1, 3, accept_changed_code=True)
    run = train(1, 4)
    ((change,),) = [json.loads(Path("run/config.json").read_text())["changes"]]
    assert change["after_step"] == 2 and change["replaced"] == {"the value of SIGN": first["the value of SIGN"]}
    assert "Resumed after step 2: The value of SIGN changed." in run.report.read_text()


@pytest.mark.integration
def test_a_file_that_a_reward_reads_counts_and_one_that_it_writes_does_not(rows_file):
    Path("my.py").write_text(READS)
    Path("share").write_text("0.25")
    for steps in (1, 2):
        helpers.train("grpo", rows_file, "run", reward="my.py:reward", steps=steps)
    Path("share").write_text("0.75")
    with pytest.raises(InputError, match="the file share has changed"):
        helpers.train("grpo", rows_file, "run", reward="my.py:reward", steps=2)


@pytest.mark.integration
@pytest.mark.parametrize("edited", ["my.py", "share"])
def test_a_sweep_gives_the_result_of_a_rubrics_program_as_it_is_now(rows_file, held_file, edited):
    Path("rubric.toml").write_text('[[item]]\nname = "share"\nreward = "my.py:reward"\n')
    Path("my.py").write_text(READS)
    args = {k: v for k, v in (helpers.ONE_DEVICE | helpers.GRPO).items() if k != "reward"}
    args |= {"rubric": "rubric.toml", "data": str(rows_file), "eval_data": str(held_file), "steps": 0}
    found = []
    for share in ("0.25", "0.75", "0.25"):
        Path(edited).write_text(share if edited == "share" else f"def reward():\n    return K\nK = {share}\n")
        results = jaxpo.sweep({"method": "grape", "seeds": [0], "args": args}, out="sweep", quiet=True)
        found.append(results.arms["mean"].item())
    assert found == [0.25, 0.75, 0.25] and len(list(Path("sweep/runs").iterdir())) == 2


@pytest.mark.integration
def test_a_sweep_sees_an_edited_template_and_a_resumed_run_keeps_its_own(rows_file):
    model = jaxpo.export(helpers.train("sft", rows_file, "start", steps=0, chat=True), out="model")
    (model / "jaxpo_tokenizer.json").unlink()
    spec = {"method": "sft", "seeds": [0], "args": {"model": "model", "data": str(rows_file)}}
    name = jaxpo.sweep(spec, dry_run=True, quiet=True).runs.run.item()
    unbroken = helpers.train("sft", rows_file, "unbroken", model=model, steps=2)
    helpers.train("sft", rows_file, "run", model=model, steps=1)
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    assert jaxpo.sweep(spec, dry_run=True, quiet=True).runs.run.item() != name
    helpers.assert_same_run(helpers.train("sft", rows_file, "run", model=model, steps=2), unbroken)


@pytest.mark.integration
def test_eval_runs_only_code_that_this_user_has_named(rows_file, held_file, tmp_path, monkeypatch):
    Path("my.py").write_text("def reward(*, share=0.0):\n    return share\n")
    options = {"reward": "my.py:reward", "reward.share": 0.5, "eval_data": held_file}
    helpers.train("grpo", rows_file, "run", steps=0, **options)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    Path("my.py").write_text(Path("my.py").read_text() + "open('ran', 'w')\n")
    with pytest.raises(InputError, match=r"my\.py:reward, which you have not run.*--reward"):
        jaxpo.evaluate("run", mesh="data=1")
    assert not Path("ran").exists()
    assert jaxpo.evaluate("run", mesh="data=1", reward="my.py:reward")["reward"] == 0.5
    assert jaxpo.evaluate("run", mesh="data=1")["reward"] == 0.5


SCRIPT = """\
import json, os, sys, jaxpo

CACHE = json.load(open("cache.json")) if os.path.exists("cache.json") else {}


def score(completion):
    CACHE[completion] = 0.5
    json.dump(CACHE, open(f"cache.{os.getpid()}", "w"))
    os.replace(f"cache.{os.getpid()}", "cache.json")
    return 0.5


if __name__ == "__main__":
    args = json.loads(sys.argv[1]) | {"reward": score}
    results = jaxpo.sweep({"method": "grpo", "seeds": [0, 1], "args": args}, out="sweep", workers=2)
    print(results.arms["mean"].item())
"""


@pytest.mark.slow
def test_a_scripts_reward_with_a_cache_on_disk_runs_in_workers_and_is_not_redone(rows_file):
    Path("study.py").write_text(SCRIPT)
    args = helpers.ONE_DEVICE | {"data": str(rows_file), "steps": 1, "group_size": 4, "max_new_tokens": 8}
    for expected in ("2 runs to go", "Every run has already finished"):
        done = subprocess.run(
            [sys.executable, "study.py", json.dumps(args)], capture_output=True, text=True, check=False
        )
        assert expected in done.stderr and done.stdout == "0.5\n", done.stderr
