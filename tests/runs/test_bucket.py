"""Runs in a bucket, against a stand-in for Cloud Storage, in a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxpo
from jaxpo import InputError
from tests import cluster, helpers
from tests.runs.bucket_server import Server
from tests.sweeps.specs import wait_for

OUT = "gs://lab/study/run"


@pytest.mark.parametrize("out", ["s3://lab/run", "gs://lab", "gs://lab/", "gs://lab/../run", Path(OUT)])
def test_other_addresses_are_refused(rows_file, out, no_loading):
    with pytest.raises(InputError, match="is not gs://BUCKET/FOLDER"):
        helpers.train("sft", rows_file, out)


def test_what_needs_a_folder_says_so():
    with pytest.raises(InputError, match="is an address"):
        jaxpo.sweep({"method": "sft"}, out=OUT)
    with pytest.raises(InputError, match="is an address"):
        jaxpo.export("run", out=OUT)


@pytest.mark.slow
def test_a_run_in_a_bucket_moves_between_machines(request, tmp_path, rows_file):
    if "JAXPO_TEST_ISOLATED" not in os.environ:
        return in_a_namespace(request.node.nodeid)
    server = Server()

    def machine(name):
        """Each has a cache of its own. None looks for credentials."""
        return {
            "XDG_CACHE_HOME": str(tmp_path / name),
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), server.address),
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "none.json"),
        }

    def command(name, *words):
        words = [sys.executable, "-m", "jaxpo", *map(str, words)]
        done = subprocess.run(words, env=os.environ | machine(name), capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    def train(name, **changes):
        return command(name, "train", "sft", *helpers.flags(options | {"out": OUT} | changes))

    def held(part):
        return {name.split("/")[3] for name in server.objects if name.startswith(f"study/run/{part}/")}

    options = helpers.ONE_DEVICE | {"data": rows_file, "save_every": 1, "optimizer": "sgd", "quiet": False}
    assert train("a", steps=2)[0] == 0
    # A save that was cut short, and a run that another machine has since taken further.
    server.stored("study/run/checkpoints/3/params/manifest.ocdbt", b"half")
    status, text = train("b", steps=3)
    assert status == 0 and "Resuming after step 2" in text and f"{OUT}/report.html" in text, text
    cluster.train(tmp_path, "sft", options | {"out": OUT, "steps": 4, "mesh": "fsdp=2"}, environment=machine("a"))
    assert held("checkpoints") == {"3", "4"} and len(held("tensorboard")) == 1
    assert train("c", steps=1, model=OUT, out=tmp_path / "further")[0] == 0
    assert command("d", "export", OUT, "--out", tmp_path / "exported")[0] == 0

    for name, (_, content) in server.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    found, expected = jaxpo.Run(tmp_path / "study/run"), jaxpo.train("sft", out=tmp_path / "local", steps=5, **options)
    losses = expected.curve("loss")
    helpers.assert_close(found.curve("loss"), {step: losses[step] for step in range(1, 5)})
    helpers.assert_close(helpers.weights_of(found), helpers.weights_of(expected, 4), atol=1e-6)
    assert json.loads((tmp_path / "exported/config.json").read_text())["model_type"] == "llama"

    words = [sys.executable, "-m", "jaxpo", "train", "sft", *helpers.flags(options | {"out": OUT, "steps": 10**6})]
    with subprocess.Popen(words, env=os.environ | machine("a")) as first:
        wait_for(lambda: "study/run/.lease" in server.objects, first)
        status, text = train("b", steps=10**6)
        first.terminate()
    assert status == 2 and "Another process is training" in text and "study/run/.lease" not in server.objects, text

    before = dict(server.objects)
    for changes, message in [
        ({"lr": 0.5}, f"{OUT} holds a run with different arguments"),
        ({"out": "gs://lab/study"}, "not a jaxpo run (run)"),
        ({"out": "gs://nowhere/run"}, "gs://nowhere/run could not be written"),
    ]:
        status, text = train("b", steps=10**6, **changes)
        assert status == 2 and message in text, text
    assert server.objects == before


def in_a_namespace(test):
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("unshare and ip cannot make a network namespace here")
    command = [*isolated, "env", "JAXPO_TEST_ISOLATED=1", sys.executable, "-m", "pytest", "-q", "-m", "slow", test]
    done = subprocess.run(command, cwd=cluster.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
