"""A sweep's results as tables, for a notebook."""

import functools
import os
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpo.errors import require
from jaxpo.runs import folder
from jaxpo.runs.logs import read_lines
from jaxpo.sweeps import archive, tables
from jaxpo.sweeps.analysis import Analysis
from jaxpo.sweeps.arms import describe
from jaxpo.sweeps.record import SweepRecord, read_record


class Results:
    """A sweep folder as it was when this was made, or its `results.json.gz`. Printed, it shows the comparison."""

    def __init__(self, path: str | os.PathLike[str], _planned: SweepRecord | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.is_file():
            self._analysis = archive.read(self.path)
        else:
            self._analysis = Analysis(self.path, _planned or read_record(self.path))

    def __str__(self) -> str:
        return tables.markdown(self._analysis, escape=False)

    def _repr_markdown_(self) -> str:
        return tables.markdown(self._analysis)

    @property
    def report(self) -> Path:
        """The HTML page."""
        return self.path / folder.REPORT

    @property
    def failed(self) -> dict[str, str]:
        """The error of each run that failed, by its folder."""
        return {run.name: run.outcome.error for run in self._analysis.runs if run.outcome.error is not None}

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, as in `results.csv`."""
        return pd.DataFrame(tables.run_rows(self._analysis))

    @functools.cached_property
    def arms(self) -> pd.DataFrame:
        """A row for each arm: its chosen settings, its result, and its difference from its baseline."""
        rows = []
        for arm, values, start, result, difference, verdict in self._analysis.rows:
            chosen = arm.chosen and describe(arm.chosen.settings)
            row: dict[str, object] = {"arm": arm.name, "chosen": chosen, "seeds": len(values)}
            row |= {"start": start, **{name: result and getattr(result, name) for name in ("mean", "low", "high")}}
            row |= {"baseline": arm.baseline, "difference": difference and difference.mean}
            row |= {f"difference_{end}": difference and getattr(difference, end) for end in ("low", "high")}
            rows.append(row | {"verdict": verdict, "shared_start": bool(arm.chosen and arm.chosen.has_shared_start)})
        return pd.DataFrame(rows).set_index("arm")

    def seeds_for(self, effect: float) -> dict[str, int | None]:
        """The seeds that would detect this difference four times in five, by arm. None if it takes more rows."""
        require(effect > 0, f"The effect must be positive, not {effect}.")
        return self._analysis.seeds_for(effect)

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each run and step, with every metric that was logged there."""
        require(not self.path.is_file(), f"{self.path} holds no curves. Give the sweep's folder.")
        rows: dict[tuple[str, str, int], dict[str, Any]] = {}
        for run in self._analysis.runs:
            about = tables.identity_of(run)
            for line in read_lines(self.path / run.name / folder.METRICS):
                row = rows.setdefault((run.arm.name, run.name, line["step"]), dict(about))
                # Prefixed as in `runs`, because a setting and a metric may share a name, as lr and loss do.
                row |= {
                    n if n == "step" or n.startswith(("eval/", "test/")) else f"train/{n}": v for n, v in line.items()
                }
        return pd.DataFrame(rows.values())
