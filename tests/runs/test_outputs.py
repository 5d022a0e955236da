"""What a run leaves behind: its record, logs, TensorBoard events and report."""

import base64
import json
import re
import struct
from xml.etree import ElementTree

import pytest
from tensorboardX.proto.event_pb2 import Event

from jaxpo.runs.progress import Display
from tests import helpers

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    data = helpers.write_rows(folder / "rows.jsonl", helpers.ROWS)
    held_out = helpers.write_rows(folder / "held.jsonl", [{"prompt": HOSTILE}, {"prompt": "other"}])
    for steps in (2, 3):
        run = helpers.train(
            "grpo", data, folder / "run", eval_data=held_out, test_data=held_out, steps=steps, eval_temperature=1.0
        )
    return run


def test_the_record_holds_resolved_arguments_and_versions(run):
    record = json.loads((run.path / "config.json").read_text())
    assert record["format_version"] == 1 and {"jaxpo", "jax"} <= record["versions"].keys()
    assert record["fingerprints"].keys() == {"train", "eval", "test", "model"}
    expected = {"method": "grpo", "steps": 3, "loss": "grpo", "loss.clip_low": 0.2, "mesh": "data=1,fsdp=1,tensor=1"}
    assert expected.items() <= record["arguments"].items()


def test_logged_numbers_are_those_of_the_logged_samples(run):
    for line in (line for line in run.metrics if "loss" in line):
        samples = [s for s in run.samples if (s["split"], s["step"]) == ("train", line["step"])]
        assert len(samples) == 8 and line["step_seconds"] > line["update_seconds"] > 0
        assert line["reward"] == pytest.approx(sum(s["reward"] for s in samples) / 8)
        assert line["tokens"] == sum(s["tokens"] for s in samples) == 8 * line["completion_length"]
    first, second = (s["reward"] for s in run.samples if (s["split"], s["step"]) == ("eval", 3))
    assert run.curve("eval/reward")[3] == pytest.approx((first + second) / 2)
    assert run.curve("eval/reward_stderr")[3] == pytest.approx(abs(first - second) / 2)


def test_tensorboard_holds_each_step_once_after_a_resume(run):
    (path,) = (run.path / "tensorboard").iterdir()
    content, points = path.read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "reward"]
    assert points == [(step, pytest.approx(value)) for step, value in run.curve("reward").items()]


def test_the_report_is_self_contained_and_keeps_text_as_text(run):
    page = run.report.read_text()
    assert HOSTILE not in page and "&lt;script&gt;" in page
    assert f"{run.curve('eval/reward')[3]:.3f} ±" in page and "<th>Step 0</th><th>Step 3</th>" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) >= 4 and all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    assert ElementTree.fromstring(base64.b64decode(sources[0].partition(",")[2])).tag.endswith("svg")


def test_nothing_is_held_out_of_a_file(tmp_path, rows_file):
    run = helpers.train("grpo", rows_file, tmp_path / "run", steps=2)
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert "Nothing was held out" in run.report.read_text() and "Prompt at step 2" in run.report.read_text()


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_shows_reward_speed_and_time_left(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    display = Display(0, 11, quiet=False)
    display.stepped(1, {"reward": 0.25, "loss": 1.0, "step_seconds": 9.0, "tokens_per_second": 1234.0})
    display.close()
    assert "reward 0.250  1,234 tokens/s  0:01:30 left" in capsys.readouterr().err
