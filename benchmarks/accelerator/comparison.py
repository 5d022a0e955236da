"""jaxpo's step against PyTorch's, from the figures of earlier jobs."""

from benchmarks.accelerator.job import Job

TARGET = 3


def compare(job: Job) -> None:
    """PyTorch is given its faster way of sampling, and its faster way of updating."""
    ours, best = job.earlier("step", "step, s"), 0.0
    for part in ("sample, s", "update, s"):
        found = [job.earlier(name, part) for name in ("pytorch", "pytorch-compiled")]
        if ours is None or not any(found):
            job.equals("the two sides' times", "missing", "measured")
            return
        best += min(seconds for seconds in found if seconds is not None)
    job.record("PyTorch's best step, s", best)
    job.target("jaxpo, times as fast", best / ours, TARGET)
