"""A run that is stopped, fails or is killed carries on to the same bits as one that was not."""

import json
import os
import shutil
import signal
from pathlib import Path

import jax
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.methods.recipes import RECIPES
from jaxpo.runs import checkpoint, folder
from jaxpo.sweeps.outcomes import read_outcome
from tests import helpers, wrappers

pytestmark = pytest.mark.integration

TESTS = Path(__file__).parent.parent


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sft", {"schedule": "cosine", "decay_steps": 4, "warmup_steps": 1}),
        ("grpo", {"kl": 0.1, "epochs": 2, "minibatches": 2}),
        (wrappers.both, {"reward": helpers.high_bytes}),
    ],
    ids=["sft", "grpo", "wrappers"],
)
def test_stopping_after_every_step_equals_an_unbroken_run(tmp_path, method, options):
    # Four rows in batches of two: the second stop is at the end of an epoch.
    data = helpers.write_rows(tmp_path / "rows.jsonl", helpers.ROWS[:4])
    unbroken = helpers.train(method, data, tmp_path / "unbroken", steps=4, **options)
    for steps in range(1, 5):
        resumed = helpers.train(method, data, tmp_path / "resumed", steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    assert list(resumed.curve("loss")) == [1, 2, 3, 4] and min(resumed.curve("grad_norm").values()) > 0


ONLINE = helpers.GRPO | {"reward": "tests/helpers.py:high_bytes"}
RUBRIC = {"rubric": "tests/rubric.toml", "judge": "tests/helpers.py:judge", "group_size": 4, "max_new_tokens": 8}
ANCHORS = {"control": "shuffled", "group_size": 4, "max_new_tokens": 8, "projection_steps": 5}
# Rows have the columns of every method.
ALL_ROWS = [row | pair | {"note": "A note."} for row, pair in zip(helpers.ROWS, helpers.PAIRS, strict=True)]
COMMANDS = {
    "sft": {},
    "dpo": {"reference_cache": "none"},
    "kto": {},
    "reward": {},
    "rft": ONLINE,
    "distill": {"teacher": "tiny", "group_size": 4, "max_new_tokens": 8},
    "ppo": ONLINE,
    "tapr": {"env": "tests/worlds.py:echo", "group_size": 4, "max_new_tokens": 8},
    "rail": ONLINE | {"counts": 2, "shadow_steps": 2},
    "pats": {"env": "tests/worlds.py:fussy", "group_size": 4, "max_new_tokens": 8},
    "pats_sft": {"env": "tests/worlds.py:echo"},
    "harness": {"env": "tests/worlds.py:echo", "group_size": 4, "entropy": 0.01} | helpers.ENGINEERING,
    "robustness": {"env": "notes", "env.calls": "bare", "harden": "dpo", "tries": 2, "max_new_tokens": 8},
    "grpo": ONLINE | {"kl": 0.1},
    "rloo": ONLINE,
    "drgrpo": ONLINE,
    "gspo": ONLINE,
    "dapo": ONLINE,
    "clip_cov": ONLINE,
    "kl_cov": ONLINE,
    "pipo": ONLINE | {"base": "ppo", "window": 2},
    "rrpo": ANCHORS,
    "grape": RUBRIC,
    "tests/wrappers.py:both": {"reward": "tests/helpers.py:high_bytes"},
}
BUILT_IN = [name for name in RECIPES if name in COMMANDS]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def test_the_resume_tests_cover_every_method():
    assert RECIPES.keys() - COMMANDS.keys() == {"reguide"}  # which has its own


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *((name, {}) if name in ("dpo", "pipo") else slow(name, {}) for name in BUILT_IN),
        *(slow(name, {"lora_rank": 2}) for name in BUILT_IN),
        slow("pipo", {"base": "rrpo"} | ANCHORS),
        slow("pipo", {"base": "grape"} | RUBRIC),
    ],
    ids=lambda case: case if isinstance(case, str) else "+".join(map(str, [*case.values()][:1])),
)
def test_every_method_resumes_with_its_own_state(tmp_path, monkeypatch, method, changes):
    monkeypatch.chdir(TESTS.parent)
    data, options = helpers.write_rows(tmp_path / "rows.jsonl", ALL_ROWS), COMMANDS[method] | changes
    if method == "distill":
        options["teacher"] = helpers.train("sft", data, tmp_path / "teacher", steps=2)
    unbroken = helpers.train(method, data, tmp_path / "unbroken", steps=4, **options)
    for steps in (1, 3, 4):
        resumed = helpers.train(method, data, tmp_path / "resumed", steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    assert min(resumed.curve("grad_norm").values()) > 0 and (method != "pipo" or 4 in resumed.curve("pipo/weight"))


def test_a_budget_of_sampled_tokens_ends_a_run_at_the_same_step_after_a_resume(tmp_path, rows_file, held_file):
    options = {"max_sampled_tokens": 150, "eval_data": held_file}
    unbroken = helpers.train("grpo", rows_file, tmp_path / "unbroken", steps=9, **options)
    *earlier, last = unbroken.curve("sampled_tokens").values()
    assert sum(earlier) < 150 <= sum(earlier) + last and list(unbroken.curve("eval/reward")) == [0, 3]
    for steps in (2, 9, 10):
        resumed = helpers.train("grpo", rows_file, tmp_path / "resumed", steps=steps, **options)
    assert folder.is_finished(resumed.path) and resumed.curve("loss") == unbroken.curve("loss")
    assert read_outcome(tmp_path, "resumed").final["eval/reward"] == unbroken.curve("eval/reward")[3]
    with pytest.raises(InputError, match="takes no --max-sampled-tokens"):
        helpers.train("sft", rows_file, tmp_path / "sft", max_sampled_tokens=150)


def test_a_resume_differs_from_restarting_with_the_weights_alone(tmp_path):
    data = helpers.write_rows(tmp_path / "rows.jsonl", helpers.ROWS[:1])
    first = helpers.train("sft", data, tmp_path / "run", steps=2)
    restarted = helpers.train("sft", data, tmp_path / "restarted", model=first, steps=2)
    resumed = helpers.train("sft", data, tmp_path / "run", steps=4)
    assert restarted.curve("loss")[1] == resumed.curve("loss")[3]
    assert helpers.distance(helpers.weights_of(restarted), helpers.weights_of(resumed)) > 1e-5


def test_a_failure_saves_the_last_step_and_no_line_is_lost_or_repeated(tmp_path, rows_file, held_file, monkeypatch):
    def reward(completion_ids, episode):
        return float("inf") if os.environ.get("FAILS_AT") == str(episode.id[0]) else helpers.high_bytes(completion_ids)

    options = {"steps": 5, "save_every": 2, "eval_data": held_file, "eval_every": 3, "reward": reward}
    unbroken = helpers.train("grpo", rows_file, tmp_path / "unbroken", **options)
    assert checkpoint.saved_steps(unbroken.path) == [4, 5] and list(unbroken.curve("eval/reward")) == [0, 3, 5]
    monkeypatch.setenv("FAILS_AT", "4")
    with pytest.raises(InputError, match=r"reward returned inf on .*rows\.jsonl, line"):
        helpers.train("grpo", rows_file, tmp_path / "run", **options)
    assert checkpoint.saved_steps(tmp_path / "run") == [2, 3]
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    (tmp_path / "run" / "checkpoints" / "4.orbax-checkpoint-tmp").mkdir()
    monkeypatch.delenv("FAILS_AT")
    helpers.assert_same_run(helpers.train("grpo", rows_file, tmp_path / "run", **options), unbroken)


@pytest.mark.parametrize(("presses", "saved"), [(1, [2]), (2, [])])
def test_ctrl_c_saves_the_step_and_a_second_does_not_wait(tmp_path, rows_file, presses, saved):
    pressing = {"left": presses}

    def reward(completion_ids, episode):
        while episode.id[0] == 2 and pressing["left"]:
            pressing["left"] -= 1
            signal.raise_signal(signal.SIGINT)
        return helpers.high_bytes(completion_ids)

    with pytest.raises(KeyboardInterrupt):
        helpers.train("grpo", rows_file, tmp_path / "run", steps=3, reward=reward)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert checkpoint.saved_steps(tmp_path / "run") == saved
    runs = [helpers.train("grpo", rows_file, tmp_path / name, steps=3, reward=reward) for name in ("run", "unbroken")]
    helpers.assert_same_run(*runs)


def test_a_failed_write_fails_the_run(tmp_path, rows_file):
    helpers.train("sft", rows_file, tmp_path / "run", steps=1)
    (tmp_path / "run" / "checkpoints" / "2").write_text("in the way")
    with pytest.raises(InputError, match="could not be written"):
        helpers.train("sft", rows_file, tmp_path / "run", steps=2)
    assert checkpoint.saved_steps(tmp_path / "run") == [1]


def kill_and_resume(tmp_path, data, method, options, kills, seed):
    (held := tmp_path / "held.jsonl").write_text(data.read_text().replace("+", "&"))
    options = (
        helpers.ONE_DEVICE | {"data": data, "eval_data": held, "steps": 12, "save_every": 2, "eval_every": 3} | options
    )
    helpers.assert_same_run(*helpers.killed_and_unbroken(tmp_path, method, options, kills, seed))


@pytest.mark.slow
def test_a_killed_process_resumes_bit_for_bit(tmp_path, rows_file):
    kill_and_resume(tmp_path, rows_file, "tests/wrappers.py:both", COMMANDS["tests/wrappers.py:both"], kills=2, seed=0)


ON_A_MESH = {"mesh": "data=2,fsdp=2,tensor=2", "dtype": "bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "layout"),
    [*((name, {}) for name in COMMANDS), *((name, ON_A_MESH) for name in ("dpo", "pipo", "tests/wrappers.py:both"))],
    ids=lambda case: case if isinstance(case, str) else "mesh" if case else "one",
)
def test_every_method_survives_kills(tmp_path, method, layout):
    data = helpers.write_rows(tmp_path / "rows.jsonl", ALL_ROWS)
    kill_and_resume(tmp_path, data, method, COMMANDS[method] | layout, kills=3, seed=1)


def test_each_function_compiles_once_across_lengths_rates_and_a_restore(tmp_path):
    # Prompts of 5, 7 and 6 tokens share a bucket. No other test uses this mesh, so the first step does compile.
    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * length} for length in (5, 7, 6)])
    options = {"mesh": "fsdp=4", "batch_size": 1, "schedule": "linear", "decay_steps": 9}
    compiled = []

    def listener(event, seconds, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        helpers.train("grpo", data, tmp_path / "run", steps=3, **options)
        helpers.train("grpo", data, tmp_path / "run", steps=4, **options)
        helpers.train(
            "grpo",
            data,
            tmp_path / "other",
            steps=1,
            seed=1,
            lr=0.1,
            temperature=0.7,
            **options,
            **{"loss.clip_low": 0.1},
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert [sum(name in entry for entry in compiled) for name in ("optimizer_step", "sample_blocks")] == [1, 1]


class TestAnExistingFolder:
    @pytest.fixture
    def run(self, tmp_path, rows_file):
        return helpers.train("grpo", rows_file, tmp_path / "run", steps=2)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"lr": 0.5, "seed": 3}, r"--seed was 0 and is now 3; --lr was 0.001 and is now 0.5"),
            ({"steps": 1}, "--steps was 2 and is now 1"),
            ({"loss.clip_high": 0.3}, "--loss.clip-high was 0.2"),
            ({"reward": "final_number"}, "--reward was"),
            ({"dtype": "bfloat16"}, "--dtype was float32"),
        ],
    )
    def test_other_arguments_are_refused_by_name_and_nothing_changes(self, run, rows_file, changes, message):
        before = snapshot(run.path)
        with pytest.raises(InputError, match=message):
            helpers.train("grpo", rows_file, run.path, **{"steps": 3} | changes)
        assert snapshot(run.path) == before

    def test_data_may_move_but_not_change(self, run, rows_file, tmp_path):
        moved = shutil.copy(rows_file, tmp_path / "moved.jsonl")
        assert list(helpers.train("grpo", moved, run.path, steps=3).curve("loss")) == [1, 2, 3]
        helpers.write_rows(moved, helpers.ROWS[1:])
        with pytest.raises(InputError, match="the content of --data has changed"):
            helpers.train("grpo", moved, run.path, steps=4)

    def test_a_finished_run_is_left_as_it_is(self, run, rows_file):
        before = snapshot(run.path)
        helpers.train("grpo", rows_file, run.path, steps=2)
        assert snapshot(run.path) == before

    def test_the_logs_of_a_run_whose_checkpoints_were_deleted_are_kept(self, run, rows_file):
        shutil.rmtree(run.path / "checkpoints")
        with pytest.raises(InputError, match="would overwrite its logs"):
            helpers.train("grpo", rows_file, run.path, steps=2)

    def test_the_dtype_stays_on_a_machine_with_another_default(self, run, rows_file, monkeypatch):
        monkeypatch.setattr("jaxpo.devices.platform.fast_dtype", lambda: "bfloat16")
        assert 3 in helpers.train("grpo", rows_file, run.path, steps=3, dtype=None).curve("loss")

    def test_a_second_writer_is_refused(self, run, rows_file):
        with folder.locked(run.path), pytest.raises(InputError, match="Another process"):
            helpers.train("grpo", rows_file, run.path, steps=3)

    def test_a_newer_format_is_refused(self, run, rows_file):
        path = run.path / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
        with pytest.raises(InputError, match="format version 2"):
            helpers.train("grpo", rows_file, run.path, steps=3)

    def test_export_never_overwrites(self, run):
        with pytest.raises(InputError, match="not empty"):
            jaxpo.export(run, out=run.path)


def test_zero_steps_saves_the_starting_model_and_continues(tmp_path, rows_file):
    start = helpers.train("sft", rows_file, tmp_path / "run", steps=0)
    assert checkpoint.saved_steps(start.path) == [0] and start.report.exists()
    resumed = helpers.train("sft", rows_file, tmp_path / "run", steps=2)
    helpers.assert_same_run(resumed, helpers.train("sft", rows_file, tmp_path / "unbroken", steps=2))


def test_functions_go_by_the_name_typed_and_odd_defaults_do_not_block_a_resume(tmp_path, rows_file, monkeypatch):
    source = "def make(sign):\n    return lambda completion_ids, *, judge=object(): sign * completion_ids[0]\n"
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "my.py").write_text(source + "up, down = make(1), make(-1)\n")
    monkeypatch.chdir(tmp_path / "a")
    helpers.train("grpo", rows_file, "run", reward="my.py:up", steps=1)
    monkeypatch.chdir(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert 2 in helpers.train("grpo", rows_file, "run", reward="./my.py:up", steps=2).curve("reward")
    with pytest.raises(InputError, match=r"--reward was my\.py:up and is now my\.py:down"):
        helpers.train("grpo", rows_file, "run", reward="my.py:down", steps=3)
    assert jaxpo.evaluate("run", data=rows_file, mesh="data=1")["reward"] > 0


def test_a_folder_of_other_files_is_never_written_to(tmp_path, rows_file, no_loading):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="not a jaxpo run"):
        helpers.train("sft", rows_file, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_run_that_failed_before_its_first_step_can_start_again_with_other_arguments(tmp_path, rows_file):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        helpers.train("grpo", rows_file, tmp_path / "run", steps=1, reward=lambda: 1 / 0)
    assert list(helpers.train("grpo", rows_file, tmp_path / "run", steps=1).curve("loss")) == [1]
