"""What one of the check's processes is given, and how it records its figures."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.accelerator import workload

RESULTS = "results.jsonl"


class Figure(NamedTuple):
    """`verdict` is `pass` or `FAIL` for a check, `met` or `MISSED` for a target of speed, and otherwise empty."""

    job: str
    name: str
    value: float | str
    wanted: str = ""
    verdict: str = ""

    def __str__(self) -> str:
        value = f"{self.value:.4g}" if isinstance(self.value, float) else self.value
        return f"| {self.job} | {self.name} | {value} | {self.wanted} | {self.verdict} |"


def read_figures(out: Path) -> list[Figure]:
    return [Figure(**json.loads(line)) for line in (out / RESULTS).read_text().splitlines()]


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    out: Path
    scratch: Path
    is_toy: bool

    @property
    def sizes(self) -> workload.Sizes:
        return workload.TOY if self.is_toy else workload.REAL

    def record(self, name: str, value: float | str, wanted: str = "", verdict: str = "") -> None:
        """At once, so that a job that is cut off leaves what it had found."""
        figure = Figure(self.name, name, value, wanted, verdict)
        with (self.out / RESULTS).open("a") as file:
            file.write(json.dumps(figure._asdict()) + "\n")
        print(figure, flush=True)

    def at_most(self, name: str, value: float, limit: float) -> None:
        self.record(name, float(value), f"at most {limit:.3g}", "pass" if value <= limit else "FAIL")

    def equals(self, name: str, value: str, wanted: str) -> None:
        self.record(name, value, wanted, "pass" if value == wanted else "FAIL")

    def target(self, name: str, value: float, least: float) -> None:
        """A toy has no targets."""
        verdict = "" if self.is_toy else "met" if value >= least else "MISSED"
        self.record(name, float(value), "" if self.is_toy else f"at least {least}", verdict)

    def earlier(self, job: str, name: str) -> float | None:
        """Another job's figure, if that job got so far."""
        values = [one.value for one in read_figures(self.out) if (one.job, one.name) == (job, name)]
        return float(values[-1]) if values else None

    def rows_file(self) -> Path:
        path = self.scratch / "rows.jsonl"
        path.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in workload.prompts(self.sizes)))
        return path
