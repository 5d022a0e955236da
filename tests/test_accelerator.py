"""For `make test-accelerator`, on all the devices of a machine. On a CPU they check themselves, with XLA attention."""

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import Term, losses, platform
from jaxpo.models import attention
from jaxpo.models.attention.sight import Scoring
from jaxpo.models.config import DecoderConfig, meshes_for
from tests import helpers

pytestmark = pytest.mark.slow

WIDE = DecoderConfig(512, 256, 512, 2, 4, 2, 128, tie_word_embeddings=True)


def kernel():
    return attention.kernel_for(jax.default_backend(), "bfloat16", WIDE.head_dim)


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("cap", [None, 50.0])
def test_the_platforms_kernel_passes_its_trial(width, cap, caplog):
    assert attention.checked(kernel(), Scoring("bfloat16", cap), width) == kernel(), caplog.text


@pytest.mark.parametrize("mesh", [0, -1], ids=["fsdp", "tensor"])
def test_long_rows_in_bfloat16_on_the_mesh_have_the_gradient_of_float32_on_one_device(mesh):
    batch, terms = helpers.random_batch(vocab=WIDE.vocab_size, longest=600), [Term("policy", losses.grpo)]
    sizes, memory = meshes_for(WIDE, jax.device_count())[mesh], platform.device_memory(jax.devices()[0])
    fast = helpers.small_model(sizes, "bfloat16", config=WIDE, scale=2, kernel=kernel(), memory=memory)
    exact = helpers.small_model(config=WIDE, scale=2)
    found, expected = (jax.tree.leaves(helpers.loss_and_gradient(model, batch, terms)[1]) for model in (fast, exact))
    assert max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)) < 0.05


def test_the_sampler_agrees_with_the_trainer_and_a_run_resumes(tmp_path):
    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": letter * 300} for letter in "abcd"])
    options = helpers.GRPO | {"model": "tiny", "data": data, "max_new_tokens": 100, "dtype": "bfloat16", "quiet": True}
    for steps in (1, 2):
        run = jaxpo.train("grpo", out=tmp_path / "run", steps=steps, batch_size=4, decode_slots=1, **options)
    assert list(run.curve("loss")) == [1, 2] and min(run.curve("grad_norm").values()) > 0
    assert max(run.curve("sampler_gap").values()) < 0.02
