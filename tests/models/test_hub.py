"""Loading by name from a stand-in for the hub that, like many mirrors, serves files but no listings."""

import hashlib
import http.server
import re
import threading

import jax
import numpy as np
import pytest
from huggingface_hub import constants

import jaxpo
from jaxpo import InputError
from jaxpo.context.pretrained import open_pretrained
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture
from jaxpo.models.weights import write_weights
from jaxpo.runs.folder import read_record
from tests import helpers

OLD, NEW = "a" * 40, "b" * 40
REFUSALS = {"lab/gated": (401, "GatedRepo"), "lab/absent": (401, "RepoNotFound"), "lab/unmirrored": (403, None)}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        hub, asked = self.server, re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", self.path)
        hub.requests.append(self.path)
        if asked is None or asked[3] in hub.forbidden:
            return 403, {}, b""
        if asked[1] in REFUSALS:
            return REFUSALS[asked[1]][0], {"X-Error-Code": REFUSALS[asked[1]][1]}, b""
        if asked[2] not in hub.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = hub.revisions[asked[2]]
        if not (file := hub.folders[commit] / asked[3]).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit} if hub.explains else {}, b""
        content = file.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def do_GET(self):
        status, headers, content = self.answer()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """The folder and the weights of each. The newer one is in several files."""
    found = {}
    for seed, (commit, file_bytes) in enumerate([(OLD, 10**9), (NEW, 400_000)]):
        pretrained, folder = open_pretrained("tiny", seed=seed), tmp_path_factory.mktemp("commit")
        pretrained.describe(folder)
        write_weights(folder, weights := weights_of(pretrained), pretrained.config, "float32", file_bytes)
        found[commit] = folder, weights
    assert len(list(folder.glob("*.safetensors"))) > 2
    return found


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folders = {commit: folder for commit, (folder, _) in commits.items()}
    server.revisions = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
    server.requests, server.forbidden, server.explains = [], set(), False
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def weights_of(pretrained):
    return jax.device_get(
        pretrained.weights.load(Architecture(pretrained.config, "float32", make_mesh({}), pretrained.stop_ids))
    )


def assert_loads(name, commits, commit):
    pretrained = open_pretrained(name)
    assert pretrained.weights.fingerprint == commit and pretrained.tokenizer.encode("a", start=True) == (97,)
    jax.tree.map(np.testing.assert_array_equal, weights_of(pretrained), commits[commit][1])


@pytest.mark.parametrize("explains", [True, False], ids=["hub", "mirror"])
@pytest.mark.parametrize(("name", "commit"), [("lab/model", NEW), ("lab/model@v1", OLD), (f"lab/model@{OLD}", OLD)])
def test_a_revision_loads_and_then_loads_with_no_hub(hub, commits, monkeypatch, explains, name, commit):
    hub.explains = explains
    assert_loads(name, commits, commit)
    hub.shutdown()
    hub.server_close()
    assert_loads(name, commits, commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(name, commits, commit)


def test_a_mirror_may_know_only_the_main_branch(hub, commits):
    hub.revisions = {"main": NEW}
    assert_loads("lab/model", commits, NEW)


def test_weights_wait_until_they_are_needed_and_come_from_the_commit_that_was_opened(hub, commits):
    hub.revisions["main"] = OLD
    pretrained = open_pretrained("lab/model")
    assert not [path for path in hub.requests if "safetensors" in path]
    hub.revisions["main"] = NEW
    jax.tree.map(np.testing.assert_array_equal, weights_of(pretrained), commits[OLD][1])


def test_a_file_that_the_hub_withholds_is_not_taken_to_be_absent(hub):
    hub.forbidden = {"generation_config.json"}
    with pytest.raises(InputError, match=r"did not supply generation_config\.json"):
        open_pretrained("lab/model")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/gated", "it is gated on the hub. Ask for access at https://huggingface.co/lab/gated"),
        ("lab/absent", "the hub has no such model for you. Check the name"),
        ("lab/unmirrored", "the hub has no such model for you. Check the name"),
        ("lab/model@v2", "the hub has no revision v2 of it"),
        ("lab/two--dashes", "the hub has no such model"),
        ("lab/model@", "there is no such folder"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, name, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        open_pretrained(name)
    assert "\n" not in str(raised.value) and name in str(raised.value)


def test_weights_that_were_never_downloaded_are_named_when_there_is_no_hub(hub, monkeypatch):
    open_pretrained("lab/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"needs model\.safetensors, but it is not in the cache"):
        weights_of(open_pretrained("lab/model"))


def test_a_model_that_became_gated_before_its_weights_came_says_so(hub, monkeypatch):
    open_pretrained("lab/model")
    monkeypatch.setitem(REFUSALS, "lab/model", REFUSALS["lab/gated"])
    with pytest.raises(InputError, match="not in the cache, and it is gated on the hub"):
        weights_of(open_pretrained("lab/model"))


@pytest.mark.integration
def test_a_run_resumes_and_exports_at_its_commit_after_the_branch_has_moved(hub, commits, rows_file, tmp_path):
    hub.revisions["main"] = OLD
    helpers.train("sft", rows_file, tmp_path / "run", model="lab/model", steps=1, lora_rank=2)
    hub.revisions["main"] = NEW
    run = helpers.train("sft", rows_file, tmp_path / "run", model="lab/model", steps=2, lora_rank=2)
    exported = weights_of(open_pretrained(str(jaxpo.export(run, out=tmp_path / "exported"))))
    np.testing.assert_array_equal(exported["embedding"], commits[OLD][1]["embedding"])


@pytest.mark.integration
def test_a_run_and_a_sweep_stay_at_their_commit_when_the_hub_moves_on(hub, tmp_path, rows_file):
    def sweep(*seeds):
        args = helpers.ONE_DEVICE | {"model": "lab/model", "data": str(rows_file), "steps": 1}
        return jaxpo.sweep({"method": "sft", "seeds": seeds, "args": args}, out=tmp_path / "sweep", quiet=True)

    hub.revisions["main"] = OLD
    helpers.train("sft", rows_file, tmp_path / "run", model="lab/model", steps=1)
    sweep(0)
    hub.revisions["main"] = NEW
    resumed = helpers.train("sft", rows_file, tmp_path / "run", model="lab/model", steps=2)
    helpers.assert_same_run(resumed, helpers.train("sft", rows_file, tmp_path / "old", model="lab/model@v1", steps=2))
    records = [read_record(tmp_path / "sweep" / run) for run in sweep(0, 1).runs.run]
    assert [record["fingerprints"]["model"] for record in records] == [OLD, OLD]
