"""Train the workload with TRL, and write each step's seconds as JSON: trl_side.py PRECISION STEPS FOLDER."""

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


def main(precision: str, steps: int, folder: Path) -> None:
    settings = trl.GRPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=not torch.cuda.is_available(),
        bf16=precision == "bfloat16",
        # Faster than TRL's default, at the cost of memory.
        activation_checkpointing=False,
        per_device_train_batch_size=workload.PROMPTS_PER_STEP * workload.GROUP_SIZE,
        num_generations=workload.GROUP_SIZE,
        max_completion_length=workload.NEW_TOKENS,
        generation_kwargs={"min_new_tokens": workload.NEW_TOKENS},
        beta=0.0,
        learning_rate=workload.LEARNING_RATE,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    trl.GRPOTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32),
        reward_funcs=workload.vowel_share,
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": workload.prompts(steps * workload.PROMPTS_PER_STEP)}),
        callbacks=[stopwatch],
    ).train()
    (folder / "seconds.json").write_text(json.dumps(stopwatch.seconds))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
