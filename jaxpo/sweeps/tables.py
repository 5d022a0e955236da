"""A sweep's tables as CSV, Markdown and LaTeX. Names and errors are the user's text, and stay text in each."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from jaxpo.sweeps import notes
from jaxpo.sweeps.analysis import Analysis, RunResult
from jaxpo.sweeps.arms import describe
from jaxpo.sweeps.statistics import UNDETECTED, Interval, over_seeds

Table = list[list[str]]  # the first row is the heading

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end, LaTeX would read these two as its options
    "*": "{*}",
}
_LATEX |= {
    "±": r"$\pm$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "≠": r"$\ne$",
    "≈": r"$\approx$",
    "→": r"$\to$",
    "∞": r"$\infty$",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # those that have a command; pdflatex reads none of them as text


def identity_of(run: RunResult) -> dict[str, Any]:
    return {"arm": run.arm.name, "method": run.point.method, **run.arm.compared, **run.point.settings, "seed": run.seed}


def run_rows(analysis: Analysis) -> list[dict[str, Any]]:
    """Every row has every column: what the run is, then its figures."""
    abouts = [
        identity_of(run)
        | {"status": run.outcome.status, "reported": run.point is run.arm.chosen and run.seed in analysis.seeds}
        | {"run": run.name, "error": run.outcome.error}
        for run in analysis.runs
    ]
    settings = [key for run in analysis.runs for key in (*run.arm.compared, *run.point.settings)]
    first = (analysis.measure.choosing, analysis.measure.reported)
    figures = sorted({name for run in analysis.runs for name in run.outcome.final}, key=lambda n: (n not in first, n))
    columns = dict.fromkeys(["arm", "method", *settings, "seed", "status", "reported", *figures, "run", "error"])
    return [columns | run.outcome.final | about for run, about in zip(analysis.runs, abouts, strict=True)]


def results_csv(analysis: Analysis) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    rows, text = run_rows(analysis), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in (rows[0], *(r.values() for r in rows)))
    return text.getvalue()


def comparison(analysis: Analysis) -> Table:
    """A line for each arm. A column that would say nothing is left out."""
    digits, seeds = _digits([row.result for row in analysis.rows]), len(analysis.seeds)
    has_several = len({arm.baseline for arm in analysis.arms} - {None}) > 1
    is_short = any(len(row.values) < seeds for row in analysis.rows)
    result = f"{notes.split_of(analysis.measure.reported).capitalize()} {analysis.measure.metric}"
    needed = {} if analysis.effect is None else analysis.seeds_for(analysis.effect)
    lines = [
        [
            arm.name,
            describe(arm.chosen.settings) if arm.chosen else "",
            f"{len(values)} of {seeds}" if is_short else "",
            "" if start is None else f"{start:.{digits}f}",
            _with_margin(mean, digits),
            (arm.baseline or "") if has_several else "",
            _with_margin(difference, digits, "+"),
            verdict,
            _ruled_out(difference, analysis.measure.maximise, digits) if difference and verdict == UNDETECTED else "",
            str(needed[arm.name] or "more rows") if arm.name in needed else "",
        ]
        for arm, values, start, mean, difference, verdict in analysis.rows
    ]
    verdict = "Verdict for this warm start" if analysis.has_shared_start else "Verdict"
    heading = ["Arm", "Chosen", "Seeds", "Start", result, "Against", "Difference", verdict, "Rules out"]
    heading.append(f"Seeds for {analysis.effect}")
    kept = [column for column in range(len(heading)) if any(line[column] for line in lines)]
    return [[line[column] for column in kept] for line in (heading, *lines)]


def further(analysis: Analysis) -> Table:
    """A column for each metric under `also`, and a line for each arm that has any."""
    columns = {name: [_with_margin(m, _digits(means)) for m in means] for name, means in analysis.also.items()}
    lines = [[arm.name, *cells] for arm, *cells in zip(analysis.arms, *columns.values(), strict=True) if any(cells)]
    return [["Arm", *columns], *lines] if lines else []


def every_setting(analysis: Analysis) -> Table:
    """What the choice was made on. The test results of the settings that lost are left out, lest they be chosen."""
    points = [(arm, point) for arm in analysis.arms if len(arm.points) > 1 for point in arm.points]
    counts = [analysis.rows_of(point.runs.values(), analysis.measure.choosing) for _, point in points]
    means = [over_seeds(p.validation, n) if p.validation else None for (_, p), n in zip(points, counts, strict=True)]
    digits, measure = _digits(means), analysis.measure
    lines = [
        [
            arm.name,
            describe(p.settings),
            str(len(p.validation)),
            _with_margin(mean, digits),
            "yes" if p is arm.chosen else "",
        ]
        for (arm, p), mean in zip(points, means, strict=True)
    ]
    result = f"{notes.split_of(measure.choosing).capitalize()} {measure.metric}"
    return [["Arm", "Settings", "Seeds", result, "Chosen"], *lines] if lines else []


def markdown(analysis: Analysis, escape: bool = True) -> str:
    def text(words: str) -> str:
        # An underscore inside a word is not emphasis.
        return re.sub(r"([\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", words) if escape else words

    def captioned(cells: Table, caption: str) -> str:
        table = [[text(cell) for cell in line] for line in cells]
        widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table]
        return "\n".join(lines) + f"\n\n{text(caption)}\n" if cells else ""

    doubts = "".join(f"- {text(note)}\n" for note in notes.warnings(analysis))
    parts = captioned(comparison(analysis), notes.caption(analysis)), captioned(further(analysis), notes.ALSO), doubts
    return "\n".join(filter(None, parts))


def latex(analysis: Analysis) -> str:
    first = _latex_table(comparison(analysis), " ".join([notes.caption(analysis), *notes.warnings(analysis)]))
    second = _latex_table(cells, notes.ALSO) if (cells := further(analysis)) else ""
    return f"% Needs \\usepackage{{booktabs}}.\n{first}{second}"


def _latex_table(cells: Table, about: str) -> str:
    heading, *lines = (" & ".join(map(_latex_text, line)) + r" \\" for line in cells)
    caption, columns = _latex_text(about), "l" * len(cells[0])
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", heading, r"\midrule", *lines, r"\bottomrule"]
    opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
    return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}", ""])


def _latex_text(text: str) -> str:
    def spelt(character: str) -> str:
        if character not in _GREEK:
            return _LATEX.get(character, character)
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.capitalize() if character.isupper() else name}$"

    return re.sub(r"^-(?=\d)", "$-$", "".join(map(spelt, text)))


def _digits(results: Sequence[Interval | None]) -> int:
    """Three decimals, or more if the values are too small for that. Counts in the thousands have none."""
    largest = max((abs(result.mean) for result in results if result), default=0)
    if largest >= 1000:
        return 0
    return min(max(3, 1 - math.floor(math.log10(largest))), 10) if largest else 3


def _ruled_out(difference: Interval, maximise: bool, digits: int) -> str:
    gain = difference.high if maximise else -difference.low
    return f"a gain over {math.ceil(gain * 10**digits) / 10**digits:.{digits}f}"


def _with_margin(interval: Interval | None, digits: int, sign: str = "") -> str:
    if interval is None:
        return ""
    if interval.ends:
        return f"{interval.mean:.{digits}f} ({interval.low:.{digits}f} to {interval.high:.{digits}f})"
    return f"{interval.mean:{sign}.{digits}f}" + (
        "" if math.isnan(interval.margin) else f" ± {interval.margin:.{digits}f}"
    )
