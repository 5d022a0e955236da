"""The real TPU compiler, which needs no TPU. `make test-tpu-compiler` installs it."""

import dataclasses
import json
import math
import re

import pytest

from jaxpo.cli import main
from jaxpo.models.families import read_config
from jaxpo.planning.plan import Question, programs_for
from jaxpo.planning.topology import Topology
from tests.planning.test_plan import QWEN

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Topology.parse("v5e:2x2").has_compiler, reason="libtpu is not installed"),
]


def shapes(lowered):
    """Of every array on a device."""
    found = re.findall(r"\b(bf16|f32)\[([\d,]+)\]", lowered.compile().as_text())
    return {(dtype, tuple(map(int, sizes.split(",")))) for dtype, sizes in found}


@pytest.mark.parametrize(
    ("machine", "fsdp", "changes", "new_tokens"),
    [("v5e:2x4", 2, {"num_hidden_layers": 3}, 512), ("v5e:4x8", 8, {}, 4096)],
    ids=["small", "qwen3-8b"],
)
def test_grpo_fits_and_no_device_holds_a_whole_weight_or_all_the_logits(machine, fsdp, changes, new_tokens):
    config, topology = read_config(json.loads(QWEN.read_text()) | changes, "Qwen3"), Topology.parse(machine)
    sizes, question = {"data": 1, "fsdp": fsdp, "tensor": 4}, Question(model="", topology="", max_new_tokens=new_tokens)
    programs = programs_for(question, topology, config, sizes)
    architecture = dataclasses.replace(programs.architecture, mesh=topology.mesh(sizes, to_compile=True))
    programs = dataclasses.replace(programs, architecture=architecture)

    memory, estimate = programs.compiled_memory(), programs.estimated_memory()
    print(f"{memory=} {estimate=}")
    assert memory.peak < 16 * 2**30
    assert estimate == pytest.approx(memory, rel=0.25)

    vocabulary, width, mlp, depth = (
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
    )
    for lowered in (programs.lowered_step("tpu"), programs.lowered_sampler("tpu")):
        found = shapes(lowered)
        assert [shape for _, shape in found if vocabulary in shape and math.prod(shape) > vocabulary] == []
        assert [shape for _, shape in found if mlp in shape and width in shape] == []
        # A stack of every layer's matrix is only ever the device's own part.
        stacks = {math.prod(shape) for _, shape in found if shape[0] == depth and mlp // 4 in shape and len(shape) == 3}
        assert stacks == {depth * mlp * width // topology.size}


def test_the_command_says_that_it_compiled(capsys):
    assert main(["plan", "--model", "tiny", "--topology", "v5e:2x2"]) == 0
    assert "from the TPU compiler" in capsys.readouterr().out
    for machine, sizes in {"v6e:4x4": (1, 8, 2), "v5p:4x4x4": (1, 8, 8)}.items():  # these split a physical axis
        mesh = Topology.parse(machine).mesh(dict(zip(("data", "fsdp", "tensor"), sizes, strict=True)), to_compile=True)
        assert mesh.devices.shape == sizes
    assert main(["plan", "--model", "tiny", "--topology", "v5e:3x3"]) == 2
    assert "does not take --topology v5e:3x3" in capsys.readouterr().err
