"""Write what a method leaves beside its checkpoints."""

import shutil
from pathlib import Path

import jax

from jaxpo import hosts
from jaxpo.models import lora
from jaxpo.models.decoder import Params, join_params, split_params
from jaxpo.models.weights import write_weights
from jaxpo.training import folder
from jaxpo.training.method import Outputs


def write_outputs(run: Path, outputs: Outputs) -> None:
    """The agent becomes a Hugging Face folder, with any adapter merged in."""
    agent, params = outputs.agent, Params()
    if agent is not None:
        architecture, params = agent.models["policy"]
        if architecture.lora is not None:  # into the float32 weights, not the rounded ones that it trained beside
            params = join_params(agent.resources.load_params(), split_params(params)[0])
            params["layers"] = lora.merge(architecture.lora, params["layers"])
        params = jax.tree.map(hosts.on_first_host, params)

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

    hosts.on_first(write)
