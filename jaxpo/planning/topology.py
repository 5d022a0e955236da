"""A named machine, such as `v5e:4x4` or `h100:8`, and meshes of devices that are not present."""

import dataclasses
import functools
import importlib.util
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxpo.devices.mesh import AXES, make_mesh
from jaxpo.devices.platform import CHIPS, GPU_SHARE
from jaxpo.errors import InputError, did_you_mean, first_line, require

# Without these, libtpu would ask a cloud's metadata service what it is running on.
_NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


@dataclasses.dataclass(frozen=True)
class Topology:
    chip: str
    shape: tuple[int, ...]

    @staticmethod
    def parse(name: str) -> "Topology":
        chip, _, shape = name.lower().partition(":")
        known = f"The chips are {', '.join(CHIPS)}.{did_you_mean(chip, CHIPS)}"
        require(chip in CHIPS, f"--topology {name}: there is no chip {chip!r}. {known}")
        example = {"v4": "2x2x2", "v5p": "2x2x2", "v5e": "4x4", "v6e": "4x4"}.get(chip, "8")
        is_valid = re.fullmatch(re.sub(r"\d", r"[1-9]\\d*", example), shape)
        require(is_valid, f"--topology {name} must give the number of chips, as in {chip}:{example}.")
        return Topology(chip, tuple(map(int, shape.split("x"))))

    def __str__(self) -> str:
        return f"{self.chip}:{'x'.join(map(str, self.shape))}"

    @property
    def platform(self) -> str:
        return "tpu" if CHIPS[self.chip].kind.startswith("TPU") else "gpu"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def memory(self) -> int:
        """What JAX can use of one device."""
        return int(CHIPS[self.chip].gib * (1 if self.platform == "tpu" else GPU_SHARE)) * 2**30

    @property
    def has_compiler(self) -> bool:
        return self.platform == "tpu" and importlib.util.find_spec("libtpu") is not None

    def mesh(self, sizes: Mapping[str, int], to_compile: bool) -> Any:
        if to_compile:
            return make_mesh(sizes, _tpu_devices(str(self)))
        return AbstractMesh(tuple(sizes[axis] for axis in AXES), AXES, (AxisType.Auto,) * len(AXES))


@functools.cache
def _tpu_devices(name: str) -> list[Any]:
    """Devices that can be compiled for, but not run on."""
    from jax.experimental import topologies

    os.environ.update(_NO_CLOUD)
    jax.config.update("jax_enable_compilation_cache", False)  # such programs cannot be loaded again
    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        raise InputError(f"The TPU compiler does not take --topology {name}: {first_line(error)}") from error
