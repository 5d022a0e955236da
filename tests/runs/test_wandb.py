"""Weights & Biases, offline: what a run hands to the real library is read back from the file that it would upload."""

import json

import pytest

from jaxpo import InputError
from tests import helpers


@pytest.fixture
def offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "DISABLE_GIT": "true", "X_DISABLE_STATS": "true"}
    settings |= {f"{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    yield
    wandb.teardown()


def records(path):
    """The file is a LevelDB log: a 7-byte header, then pieces of records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        at += (-at % 32768) * (-at % 32768 < 7)
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.integration
def test_a_resumed_run_is_one_wandb_run_with_every_metric(offline, rows_file, held_file, tmp_path):
    options = {"eval_data": held_file, "wandb": "team/trials", "wandb_group": "mine"}
    for steps in (2, 3):
        run = helpers.train("grpo", rows_file, tmp_path / "run", steps=steps, **options)
    logged = [record for path in sorted(run.path.glob("wandb/offline-*/*.wandb")) for record in records(path)]
    starts = [record.run for record in logged if record.HasField("run")]
    assert len({(s.entity, s.project, s.run_group, s.display_name, s.run_id) for s in starts}) == 1 < len(starts)
    assert (starts[0].entity, starts[0].project, starts[0].run_group) == ("team", "trials", "mine")
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["loss.clip_low"] == 0.2
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
        if record.HasField("history")
    ]
    assert [{name: value for name, value in line.items() if name[0] != "_"} for line in history] == run.metrics


@pytest.mark.parametrize(
    ("options", "expected"), [({"wandb_group": "g"}, "needs a --wandb project"), ({"wandb": "a/b/c"}, "ENTITY/PROJECT")]
)
def test_a_wrong_project_is_refused(options, expected, rows_file, tmp_path, no_loading):
    with pytest.raises(InputError, match=expected):
        helpers.train("sft", rows_file, tmp_path / "run", **options)
