"""`jaxpo report` for a sweep: every table and plot, and one self-contained page that holds them."""

import collections
import os
from pathlib import Path
from typing import Any

from jaxpo.errors import InputError, require
from jaxpo.runs import folder, page
from jaxpo.runs.logs import read_lines
from jaxpo.sweeps import archive, notes, record, tables
from jaxpo.sweeps.analysis import Analysis
from jaxpo.sweeps.arms import describe
from jaxpo.sweeps.gathered import gather
from jaxpo.sweeps.links import write_links
from jaxpo.sweeps.results import Results

_SHOWN_PROMPTS = 3


def report(
    path: str | os.PathLike[str],
    /,
    *more: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    metric: str | None = None,
) -> Results:
    """Write the tables, `plots/` and `report.html` of a sweep so far, or of any finished runs, to compare them.

    From a sweep's `results.json.gz`, it redraws the tables and the comparison.

    Args:
        out: For runs: the folder of their comparison, in which the first is the baseline. For that file: where to draw.
        metric: For runs: what to compare them by. By default the reward, the accuracy or the loss.
    """
    if Path(path).expanduser().is_file():
        require(not more and metric is None, f"{path} is redrawn alone, by the metric of its sweep.")
        return _redraw(Results(path), out)
    if out is None:
        require(not more and metric is None, "To compare runs, give the folder for the report as --out.")
        return _write(Results(path))
    gather([path, *more], Path(out).expanduser(), metric)
    return _write(Results(out))


def _redraw(results: Results, out: str | os.PathLike[str] | None) -> Results:
    from jaxpo.sweeps.plots import draw_comparison  # matplotlib is slow to import

    if out is not None:
        out = Path(out).expanduser()
        require(not out.is_file() and not record.is_sweep(out), f"--out {out} is a file or a sweep. Give a new folder.")
        out.mkdir(parents=True, exist_ok=True)
        _write_tables(results._analysis, out)
        for name, content in draw_comparison(results._analysis).items():
            (out / name).write_bytes(content)
    return results


def _write_tables(analysis: Analysis, out: Path) -> None:
    folder.write_atomically(out / record.RESULTS, tables.results_csv(analysis))
    folder.write_atomically(out / record.MARKDOWN, tables.markdown(analysis))
    folder.write_atomically(out / record.LATEX, tables.latex(analysis))


def _write(results: Results) -> Results:
    from jaxpo.sweeps.plots import draw_all, draw_panels  # matplotlib is slow to import

    analysis, out = results._analysis, results.path
    write_links(out, record.read_record(out))
    _write_tables(analysis, out)
    (out / record.ARCHIVE).write_bytes(archive.packed(analysis))
    plots = draw_all(analysis)
    (out / record.PLOTS).mkdir(exist_ok=True)
    for pattern in ("comparison.svg", "curves-*.svg", "training-*.svg", "sensitivity.svg", f"{record.PANELS}/*.pdf"):
        for outdated in (out / record.PLOTS).glob(pattern):
            outdated.unlink()
    images = collections.defaultdict(list)
    for name, image in plots.items():
        folder.write_atomically(out / record.PLOTS / name, image)
        images[Path(name).stem.partition("-")[0]].append(page.embedded(image))
    for name, document in draw_panels(analysis).items():
        (out / record.PLOTS / record.PANELS).mkdir(exist_ok=True)
        (out / record.PLOTS / record.PANELS / name).write_bytes(document)
    html = page.render(
        "sweeps/report.html.jinja",
        name=out.name,
        analysis=analysis,
        comparison=tables.comparison(analysis),
        caption=notes.caption(analysis),
        warnings=notes.warnings(analysis),
        further=tables.further(analysis),
        about_further=notes.ALSO,
        every_setting=tables.every_setting(analysis),
        images=dict(images),
        samples=_samples(analysis),
        describe=describe,
    )
    folder.write_atomically(results.report, html)
    if analysis.missing_metric:
        raise InputError(f"{analysis.missing_metric} The runs are kept, and another metric repeats none.")
    return results


def _samples(analysis: Analysis) -> dict[str, list[dict[str, Any]]]:
    """Each arm's last answers to the first validation prompts, from its first seed."""
    samples = {}
    for arm in analysis.arms:
        for run in list(analysis.reported_runs(arm).values())[:1]:
            last = analysis.outcomes[run].steps
            lines = [line for line in read_lines(analysis.path / run / folder.SAMPLES) if line["step"] == last]
            if shown := ([line for line in lines if line["split"] == "eval"] or lines)[:_SHOWN_PROMPTS]:
                samples[arm.name] = shown
    return samples
