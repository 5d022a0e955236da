"""The metrics of several held-out sets as one dict."""

import math
import statistics
from collections.abc import Mapping

from jaxpo.metrics.statistics import ERRORS


def over_sets(by_name: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each set's metrics after its name, and the mean over the sets of those that all have. Counts are added up."""
    sets, combined = list(by_name.values()), dict[str, float]()
    for metric in sets[0]:
        if not all(metric in own for own in sets):
            continue
        values = [own[metric] for own in sets]
        if metric.endswith("_stderr"):
            combined[metric] = math.hypot(*values) / len(sets)
        elif not metric.endswith(ERRORS):
            combined[metric] = sum(values) if {type(value) for value in values} == {int} else statistics.fmean(values)
    return combined | {f"{name}/{metric}": value for name, own in by_name.items() for metric, value in own.items()}
