"""One small file with every run's results, from which a sweep's tables can be redrawn without its runs."""

import dataclasses
import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from jaxpo.errors import InputError, require
from jaxpo.sweeps.analysis import Analysis
from jaxpo.sweeps.outcomes import Outcome
from jaxpo.sweeps.record import FORMAT_VERSION

_OF_THE_RECORD = ("fingerprints", "measured", "measures", "rows")
# The arguments that decide whether two runs can be compared.
_ARGUMENTS = {"method", "dtype", "max_sampled_tokens", "data", "eval_data", "test_data", "env", "reward", "loss"}
_ARGUMENTS |= {"reduction", "rubric", "judge", "weighting", "control"}
_ARGUMENTS |= {"eval_temperature", "top_k", "top_p", "min_p"}
_FOLDER = re.compile(r"""(?<=["'\s,=:*])/[^"'\s,:]+/""")


def packed(analysis: Analysis) -> bytes:
    """It is made to be shared, so a folder's path is replaced by a checksum, which still tells two apart."""
    outcomes = {run.name: _trimmed(run.outcome) for run in analysis.runs}
    text = json.dumps({"format_version": FORMAT_VERSION, "sweep": analysis.record, "outcomes": outcomes})
    text = _FOLDER.sub(lambda found: f"{zlib.crc32(found[0].encode()):08x}/", text)
    return gzip.compress(text.encode(), mtime=0)


def read(path: Path) -> Analysis:
    try:
        stored = json.loads(gzip.decompress(path.read_bytes()))
        version, record, found = stored["format_version"], stored["sweep"], stored["outcomes"]
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a sweep's results.json.gz. Give that file, or the sweep's folder.") from None
    require(version <= FORMAT_VERSION, f"{path} has format version {version}. Upgrade jaxpo to read it.")
    names = (name for arm in record["arms"] for point in arm["points"] for name in point["runs"].values())
    outcomes = {name: Outcome(**found[name]) if name in found else Outcome("pending") for name in names}
    return Analysis(path, record, outcomes=outcomes)


def _trimmed(outcome: Outcome) -> dict[str, Any]:
    kept = {field.name: getattr(outcome, field.name) for field in dataclasses.fields(outcome)}
    if "test" in outcome.row_rewards:
        kept["row_rewards"] = {"test": outcome.row_rewards["test"]}
    if outcome.stored is not None:
        arguments = outcome.stored["arguments"]
        kept["stored"] = {name: value for name, value in outcome.stored.items() if name in _OF_THE_RECORD}
        kept["stored"]["arguments"] = {k: v for k, v in arguments.items() if k.partition(".")[0] in _ARGUMENTS}
    return kept
