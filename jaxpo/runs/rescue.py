"""Save the last finished step when the next one fails, or does not end after SIGTERM."""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping

import jax

from jaxpo import codec
from jaxpo.devices import meter, signals
from jaxpo.errors import InputError, first_line
from jaxpo.identity.files import callers
from jaxpo.runs.procedure import State

GRACE = 3.0  # seconds in which a step may still end by itself

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that a checkpoint holds."""

    step: int
    state: State
    log_sizes: Mapping[str, int]
    sampled_tokens: int
    is_evaluated: bool = True  # false while an evaluation that is due is missing from the logs


class Rescue:
    """It works on one host. Several must save together, which they can do only between steps.

    `start_saving` returns a function that waits for the checkpoint.
    """

    def __init__(self, start_saving: Callable[[Progress], Callable[[], None]]) -> None:
        self._start_saving = start_saving
        self._unsaved: Progress | None = None
        self._writing: Callable[[], None] | None = None

    def reached(self, progress: Progress) -> None:
        """The slots' state is copied, since the next step may change it in place."""
        if jax.process_count() == 1:
            structure, copies = codec.snapshot(progress.state.slots)
            slots = codec.decode(structure, lambda node: copies[node["key"]])
            self._unsaved = dataclasses.replace(progress, state=progress.state._replace(slots=slots))

    def save(self, progress: Progress) -> None:
        """It is written in the background, until `wait`."""
        with signals.SAVING:
            self.wait()
            self._unsaved = None
            self._writing = self._start_saving(progress)

    def wait(self) -> None:
        """For the checkpoint that is being written, if any. A failure to write it is raised here."""
        with signals.SAVING:
            writing, self._writing = self._writing, None
            if writing is not None:
                with meter.phase("save"):
                    writing()

    def _save_unsaved(self) -> bool:
        """False if an update has already used up those weights."""
        progress = self._unsaved
        leaves = [] if progress is None else jax.tree.leaves(progress.state.learner)
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
            return False
        try:
            if progress is not None:
                self.save(progress)
            self.wait()
        except (InputError, OSError, RuntimeError) as error:
            logger.warning("The last step could not be saved: %s", first_line(error))
            return False
        if progress is not None:
            logger.warning("Saved step %d. Run the same command to resume.", progress.step)
        return True

    @contextlib.contextmanager
    def standing_by(self, before_exit: Callable[[], None]) -> Iterator[None]:
        def on_termination(ended: threading.Event) -> None:
            while not ended.wait(GRACE):
                with signals.SAVING:
                    if not ended.is_set() and self._save_unsaved():
                        before_exit()
                        os._exit(signals.TERMINATED)  # the main thread may never come back

        try:
            with signals.listening(on_termination, callers) if jax.process_count() == 1 else contextlib.nullcontext():
                yield
                self.wait()
        except Exception:
            with signals.SAVING:
                self._save_unsaved()
            raise
        finally:
            with contextlib.suppress(InputError):
                self.wait()  # even at a second Ctrl-C, because the folder is about to be unlocked
