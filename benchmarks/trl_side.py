"""Train a workload with TRL, and write each step's seconds as JSON: trl_side.py METHOD PRECISION STEPS FOLDER."""

import json
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl
import workload


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def load() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)


def grpo(steps: int, shared: dict[str, object]) -> transformers.Trainer:
    settings = trl.GRPOConfig(
        per_device_train_batch_size=workload.PROMPTS_PER_STEP * workload.GROUP_SIZE,
        num_generations=workload.GROUP_SIZE,
        max_completion_length=workload.NEW_TOKENS,
        generation_kwargs={"min_new_tokens": workload.NEW_TOKENS},
        beta=0.0,
        **shared,
    )
    data = datasets.Dataset.from_dict({"prompt": workload.prompts(steps * workload.PROMPTS_PER_STEP)})
    return trl.GRPOTrainer(model=load(), reward_funcs=workload.vowel_share, args=settings, train_dataset=data)


def dpo(steps: int, shared: dict[str, object]) -> transformers.Trainer:
    """The reference model runs inside every step."""
    settings = trl.DPOConfig(per_device_train_batch_size=workload.PAIRS_PER_STEP, beta=0.1, **shared)
    data = datasets.Dataset.from_list(workload.pairs(steps * workload.PAIRS_PER_STEP))
    return trl.DPOTrainer(model=load(), ref_model=load(), args=settings, train_dataset=data)


def main(method: str, precision: str, steps: int, folder: Path) -> None:
    shared = {
        "output_dir": str(folder / "run"),
        "use_cpu": not torch.cuda.is_available(),
        "bf16": precision == "bfloat16",
        # Faster than TRL's default, at the cost of memory.
        "activation_checkpointing": False,
        "learning_rate": workload.LEARNING_RATE,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer, stopwatch = {"grpo": grpo, "dpo": dpo}[method](steps, shared), Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    (folder / "seconds.json").write_text(json.dumps(stopwatch.seconds))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
