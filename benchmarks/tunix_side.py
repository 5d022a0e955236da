"""Train the GRPO workload with Tunix in float32, and write its steps as JSON: tunix_side.py STEPS FOLDER."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ["WANDB_MODE"] = "disabled"

import jax
import numpy as np
import optax
import transformers
import workload
from flax import nnx
from huggingface_hub import hf_hub_download
from tunix.models.llama3 import model, params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout


class TimedCluster(rl_cluster.RLCluster):
    """A step lasts from the start of its sampling until its new weights are ready."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.steps: list[dict[str, float]] = []

    def generate(self, *given: Any, **named: Any) -> Any:
        self.started = time.perf_counter()
        self.sampled = super().generate(*given, **named)
        assert self.sampled.left_padded_prompt_tokens.shape[1] == workload.PROMPT_TOKENS
        return self.sampled

    def update_actor(self, *given: Any, **named: Any) -> None:
        super().update_actor(*given, **named)
        jax.block_until_ready(nnx.state(self.actor_trainer.model))
        if len(self.steps) < self.actor_trainer.train_steps:
            seconds, tokens = time.perf_counter() - self.started, sum(map(len, self.sampled.tokens))
            self.steps.append({"step_seconds": seconds, "tokens": tokens})


def load(folder: str, config: Any, mesh: jax.sharding.Mesh) -> nnx.Module:
    shape = model.ModelConfig(
        vocab_size=config.vocab_size,
        embed_dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rope_theta=json.loads((Path(folder) / "config.json").read_text())["rope_theta"],
        norm_eps=config.rms_norm_eps,
        weight_tying=config.tie_word_embeddings,
    )
    return params.create_model_from_safe_tensors(folder, shape, mesh, dtype=np.float32)


def main(steps: int, out: Path) -> None:
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = str(Path(hf_hub_download(workload.MODEL, file)).parent)
    config, size = transformers.AutoConfig.from_pretrained(folder), workload.PROMPTS_PER_STEP
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
    sampling = base_rollout.RolloutConfig(
        max_prompt_length=workload.PROMPT_TOKENS,
        max_tokens_to_generate=workload.NEW_TOKENS,
        kv_cache_size=workload.PROMPT_TOKENS + workload.NEW_TOKENS,
        eos_tokens=[config.vocab_size],  # no token has this id, so every completion has its full length
        temperature=1.0,
        top_k=None,
        top_p=1.0,
    )
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1), optax.adamw(workload.LEARNING_RATE, weight_decay=0)),
        max_steps=steps,
        eval_every_n_steps=steps + 1,
        **dict.fromkeys(("mini_batch_size", "train_micro_batch_size", "rollout_micro_batch_size"), size),
    )
    roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
    settings = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        rollout_engine="vanilla",
        training_config=training,
        rollout_config=sampling,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    cluster = TimedCluster(actor=load(folder, config, mesh), tokenizer=tokenizer, cluster_config=settings)
    # Tunix adds a token to the start of each prompt, so one is taken from its end.
    prompts = np.reshape([prompt.rpartition(" ")[0] for prompt in workload.prompts(steps * size)], (steps, size))
    method = grpo_learner.GRPOConfig(num_generations=workload.GROUP_SIZE, num_iterations=1, beta=0.0)

    def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
        return workload.vowel_share(completions)

    with mesh:
        grpo_learner.GRPOLearner(cluster, method, reward).train([{"prompts": batch} for batch in prompts])
    (out / "steps.json").write_text(json.dumps(cluster.steps))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
