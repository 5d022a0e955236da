"""Train a workload with TRL, and write its steps as JSON: trl_side.py WORKLOAD PRECISION STEPS FOLDER."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import torch
import transformers
import trl
import workload

tokens: list[int] = []  # the completion tokens of each step that samples


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def load() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32)


def counting(reward: Callable[..., list[float]]) -> Callable[..., list[float]]:
    def counted(completion_ids: list[list[int]], **columns: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return reward(**columns)

    return counted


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
    return trl.GRPOTrainer(model=load(), reward_funcs=counting(workload.vowel_share), args=settings, train_dataset=data)


def gsm8k(steps: int, shared: dict[str, object]) -> transformers.Trainer:
    """All 32 are sampled together. On a CPU the update takes half a group at a time, to stay within 12 GiB."""
    parts = 2 * workload.QUESTIONS_PER_STEP if shared["use_cpu"] else 1
    settings = trl.GRPOConfig(
        per_device_train_batch_size=workload.QUESTIONS_PER_STEP * workload.GROUP_SIZE // parts,
        gradient_accumulation_steps=parts,
        num_generations=workload.GROUP_SIZE,
        max_completion_length=workload.LONGEST_ANSWER,
        beta=0.0,
        **shared,
    )
    data = datasets.Dataset.from_list(workload.questions(steps * workload.QUESTIONS_PER_STEP))
    return trl.GRPOTrainer(model=load(), reward_funcs=counting(workload.is_right), args=settings, train_dataset=data)


def dpo(steps: int, shared: dict[str, object]) -> transformers.Trainer:
    """The reference model runs inside every step."""
    settings = trl.DPOConfig(per_device_train_batch_size=workload.PAIRS_PER_STEP, beta=0.1, **shared)
    data = datasets.Dataset.from_list(workload.pairs(steps * workload.PAIRS_PER_STEP))
    return trl.DPOTrainer(model=load(), ref_model=load(), args=settings, train_dataset=data)


def main(name: str, precision: str, steps: int, folder: Path) -> None:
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
    trainer, stopwatch = {"grpo": grpo, "dpo": dpo, "gsm8k": gsm8k}[name](steps, shared), Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    counts = tokens or [2 * workload.PAIRS_PER_STEP * workload.NEW_TOKENS] * steps
    lines = [{"step_seconds": s, "tokens": count} for s, count in zip(stopwatch.seconds, counts, strict=True)]
    (folder / "steps.json").write_text(json.dumps(lines))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
