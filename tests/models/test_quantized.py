import numpy as np
import pytest

import jaxpo
from jaxpo.models.quantized import LEVELS, as_quantized, is_quantized, quantize
from tests import helpers


def test_the_levels_are_those_that_qlora_lists():
    listed = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407]
    np.testing.assert_allclose(LEVELS, [*listed, 0.5626, 0.7230, 1], atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("width", "block"), [(128, 64), (40, 8)])
def test_each_weight_becomes_the_nearest_level_of_its_block(bits, width, block):
    weight = np.random.default_rng(width).standard_t(3, (2, 5, width)).astype(np.float32)
    weight[0, 0] = 0
    blocks, levels = np.float64(weight).reshape(-1, block, 1), LEVELS if bits == 4 else np.arange(-127, 128) / 127
    choices = np.abs(blocks).max(1, keepdims=True) * levels
    expected = np.take_along_axis(choices, np.abs(blocks - choices).argmin(-1, keepdims=True), -1)
    np.testing.assert_allclose(as_quantized(weight, bits), expected.reshape(weight.shape), rtol=1e-5)
    assert quantize(weight, bits).codes.nbytes == weight.size * bits // 8


@pytest.mark.parametrize(
    ("bits", "mesh"),
    [
        pytest.param(4, "data=1", marks=pytest.mark.integration),
        pytest.param(8, "fsdp=2,tensor=2", marks=pytest.mark.slow),
    ],
)
def test_the_sampler_the_trainer_and_the_saved_run_are_one_model(tmp_path, rows_file, bits, mesh):
    options = {"lora_rank": 2, "lora_base_bits": bits, "lr": 0.03, "mesh": mesh}
    method = jaxpo.methods.grpo(reward=helpers.high_bytes, group_size=4, sampling=jaxpo.Sampling(max_new_tokens=8))
    state, history = helpers.drive(method, rows_file, steps=3, **options)
    ctx = helpers.setup(method, rows_file, **options).replace(learner=state.learner)
    layers = ctx.models["policy"].params["layers"]
    assert is_quantized(layers["down"]) and not is_quantized(layers["down_lora_a"])
    # The third step's episodes were sampled from the weights after the second.
    for steps in (1, 2):
        run = helpers.train(method, rows_file, tmp_path / "run", steps=steps, **options)
    batch = jaxpo.to_batch(history[-1][0])
    for name in (run.path, jaxpo.export(run, out=tmp_path / "exported"), "tiny"):
        found = helpers.setup(jaxpo.methods.sft(), rows_file, model=name).inspect(batch, model="ref")
        gap = np.abs(found - batch.columns["sampler_logp"])[batch.mask].max()
        assert (gap < 1e-4) == (name != "tiny")


def test_bits_need_an_adapter(tmp_path, rows_file):
    with pytest.raises(jaxpo.InputError, match="need a --lora-rank"):
        helpers.train("sft", rows_file, tmp_path / "run", lora_base_bits=4)
