"""Turn a device's out-of-memory error into the flags that would avoid it."""

import contextlib
import re
from collections.abc import Iterator

import jax

from jaxpo.errors import InputError, first_line

_WEIGHTS = "train an adapter with --lora-rank, or split the model over more devices with --mesh"
_ADVICE = {
    "load": ("loading the weights and the optimizer's state", f"Use a smaller --model, {_WEIGHTS}"),
    "sample": ("sampling", "Lower --decode-slots or --max-new-tokens, or raise tensor in --mesh"),
    "inspect": ("a pass without gradients", "Lower --micro-batch-size or --max-length"),
    "update": ("the update", f"Lower --micro-batch-size, --max-new-tokens or --max-length, {_WEIGHTS}"),
}


@contextlib.contextmanager
def explained(phase: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        doing, advice = _ADVICE[phase]
        cause = first_line(error)[:200] or type(error).__name__
        raise InputError(f"Out of memory in {doing} ({cause}). {advice}. `jaxpo plan` shows what fits.") from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.I))
