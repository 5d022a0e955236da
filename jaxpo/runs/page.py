"""What the reports of runs and of sweeps share: the page, and the look of a plot."""

import base64
import functools
import io
from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """A template, named by its path in the package. Every value is escaped."""
    return _environment().get_template(template).render(**values)


def label(axes: Any, title: str, x: str) -> None:
    """Names are the user's, so a dollar sign in one is not mathematics."""
    axes.set_title(title, loc="left", fontsize=11, parse_math=False, y=1.04)
    axes.set_xlabel(x, fontsize=9, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def svg(figure: Any) -> str:
    """With no random ids and no date, so that the same logs give the same file."""
    from matplotlib import rc_context

    image = io.StringIO()
    with rc_context({"svg.hashsalt": "jaxpo", "svg.fonttype": "none"}):
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def pdf(figure: Any) -> bytes:
    """With TrueType fonts, which publishers ask for."""
    from matplotlib import rc_context

    document = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(document, format="pdf", metadata={"CreationDate": None})
    return document.getvalue()


def embedded(image: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image.encode(errors="replace")).decode()


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent.parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
