"""Write a model that is still on the devices as a Hugging Face folder, with any adapter merged in."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from jaxpo.context.setup import Setup
from jaxpo.devices import hosts
from jaxpo.models import lora
from jaxpo.models.architecture import Model, split_params
from jaxpo.models.pieces import Pieces, is_stacked
from jaxpo.models.weights import write_weights


@contextlib.contextmanager
def exporting(model: Model, setup: Setup) -> Iterator[Callable[[Path], None]]:
    architecture, params = model
    streams = []
    if architecture.lora is None:
        params = jax.tree.map_with_path(lambda path, weight: Pieces(hosts.in_pieces(weight, is_stacked(path))), params)
        streams = [pieces.stream for pieces in jax.tree.leaves(params)]
    else:  # into the starting weights as stored, not the rounded ones that it trained beside
        added = hosts.fetch(split_params(params)[0])
        base = hosts.fetch(setup.read_params())
        layers = lora.as_trained_on(architecture.lora, architecture.config, base["layers"])
        params = base | added | {"layers": lora.merge(architecture.lora, layers, added["layers"])}

    def write(target: Path) -> None:
        setup.pretrained.describe(target)
        write_weights(target, params, architecture.config, "float32")

    try:
        yield write
    finally:  # every host takes part in fetching each piece, even after a failed write
        for stream in streams:
            for _ in stream:
                pass
