"""Write what a method leaves beside its checkpoints."""

import collections
import itertools
import shutil
from pathlib import Path

import jax

from jaxpo import hosts
from jaxpo.models import lora
from jaxpo.models.decoder import Params, split_params
from jaxpo.models.pieces import Pieces, is_stacked
from jaxpo.models.weights import write_weights
from jaxpo.training import folder
from jaxpo.training.method import Outputs


def write_outputs(run: Path, outputs: Outputs) -> None:
    """The agent becomes a Hugging Face folder, with any adapter merged in."""
    agent, params, fetched = outputs.agent, Params(), []
    if agent is not None:
        architecture, params = agent.models["policy"]
        if architecture.lora is None:
            params = jax.tree.map_with_path(
                lambda path, weight: Pieces(hosts.in_pieces(weight, is_stacked(path))), params
            )
            fetched = [pieces.stream for pieces in jax.tree.leaves(params)]
        else:  # into the starting weights as stored, not the rounded ones that it trained beside
            added = hosts.fetch(split_params(params)[0])
            base = hosts.fetch(agent.resources.read_params())
            params = base | added | {"layers": lora.merge(architecture.lora, base["layers"], added["layers"])}

    def write() -> None:
        for name, text in outputs.files.items():
            (run / folder.OUTPUTS).mkdir(exist_ok=True)
            folder.write_atomically(run / folder.OUTPUTS / name, text)
        if agent is not None:
            staged = run / f"{folder.AGENT}.partial"
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            agent.resources.origin.describe(staged)
            write_weights(staged, params, "float32")
            shutil.rmtree(run / folder.AGENT, ignore_errors=True)
            staged.replace(run / folder.AGENT)

    def write_on_first() -> None:
        try:
            if hosts.is_first():
                write()
        finally:  # every host takes part in fetching each piece, even after a failed write
            collections.deque(itertools.chain(*fetched), maxlen=0)

    hosts.on_each(write_on_first)
