"""Eight simulated devices, no telemetry, and the models and data that tests share."""

import functools
import gc
import os
import signal
import time
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["JAXPO_DATA"] = "/nonexistent"  # a test that needs benchmarks names its own folder
# Tests keep their compiled programs apart from the user's.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".xla_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")

import jax
import pytest

from tests import helpers

MAPPINGS = Path("/proc/self/maps")
mappings_counted_at = 0.0
gc.set_threshold(50_000)
# A shell's background job ignores Ctrl-C, and so would every process that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def from_the_hub(name, files):
    """Downloaded without jaxpo, so that a fault in jaxpo cannot pass for an unreachable hub."""
    import huggingface_hub

    try:
        paths = [huggingface_hub.hf_hub_download(name, file) for file in files]
    except Exception as error:
        pytest.skip(f"the hub did not supply {name}: {type(error).__name__}")
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def smol():
    """The folder of the real pretrained model."""
    settings = [f"{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")]
    return from_the_hub(helpers.SMOL, [*settings, "special_tokens_map.json", "model.safetensors"])


@pytest.fixture(scope="session")
def spiece():
    """A real SentencePiece file."""
    return from_the_hub("google-t5/t5-small", ["spiece.model"]) / "spiece.model"


@pytest.fixture(scope="session")
def gsm8k():
    return helpers.public_data("gsm8k/train.jsonl").parent


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """Reference log-probabilities and trusted code go to folders of the test's own, not the user's."""
    from jaxpo.devices import platform

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setattr(platform, "default_reference_cache", functools.cache(lambda: tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def room_to_compile():
    """Every compiled program keeps some memory mappings, of which Linux allows a process 65,530."""
    global mappings_counted_at
    if MAPPINGS.exists() and time.monotonic() > mappings_counted_at + 1:
        mappings_counted_at = time.monotonic()
        if MAPPINGS.read_bytes().count(b"\n") > 45_000:
            jax.clear_caches()
            gc.unfreeze()
    # What outlives a test is mostly JAX's caches. Walking them in every collection would take a tenth of the time.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Drawing takes longer than a small run. Reports are still written, and tests marked `draws` get their plots."""
    from jaxpo.runs import page, report

    if not (request.node.get_closest_marker("draws") or request.node.get_closest_marker("slow")):
        monkeypatch.setattr(report, "_plot", lambda name, curves: "")
        monkeypatch.setattr(page, "svg", lambda figure: "<svg/>")
        monkeypatch.setattr(page, "pdf", lambda figure: b"")


@pytest.fixture(autouse=True)
def optimized(request):
    """`make test` has the compiler skip its optimizations, which pays unless a test computes more than it compiles."""
    is_wanted = "smol" in request.fixturenames or request.node.get_closest_marker("computes")
    if not (is_wanted and jax.config.values.get("jax_disable_most_optimizations")):
        yield
        return
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def rows_file(tmp_path):
    return helpers.write_rows(tmp_path / "rows.jsonl", helpers.ROWS)


@pytest.fixture
def pairs_file(tmp_path):
    return helpers.write_rows(tmp_path / "pairs.jsonl", helpers.PAIRS)


@pytest.fixture
def held_file(tmp_path):
    return helpers.write_rows(tmp_path / "held_rows.jsonl", helpers.HELD)


@pytest.fixture
def held_pairs(tmp_path):
    return helpers.write_rows(tmp_path / "held_pairs.jsonl", helpers.HELD_PAIRS)


@pytest.fixture
def no_loading(monkeypatch):
    """Fails the test if any weights are loaded."""
    from jaxpo.context.setup import Setup

    original = Setup.load_params

    def load_params(self, for_inference=False):
        self.architecture, self.data  # noqa: B018
        pytest.fail(f"{original.__name__} was reached")

    monkeypatch.setattr(Setup, "load_params", load_params)
