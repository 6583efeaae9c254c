"""Writes the report as one self-contained HTML page, with its figures also as files."""

import base64
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from specfed_mpi.report import figures
from specfed_mpi.report.samples import side_by_side
from specfed_mpi.report.sections import Report

_FIGURES = (
    figures.speed,
    figures.round_time,
    figures.workers,
    figures.acceptance,
    figures.uplink,
    figures.bias,
    figures.acceptance_shift,
    figures.bias_against_bytes,
)
_FIRST_HUE, _HUE_STEP = 210, -137  # Steps of the golden angle keep any number of hues apart.


def _images(draws: Iterable[Callable[[Any], Any]], data: Any, folder: Path) -> list[dict[str, Any]]:
    images = []
    for draw in draws:
        pdf, png = (folder / f"{draw.__name__}.{suffix}" for suffix in ("pdf", "png"))
        for path in (pdf, png):
            path.unlink(missing_ok=True)  # An earlier report's figure must not pass for this one's.
        if figure := draw(data):
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse Type 3 fonts.
                figure.savefig(pdf)
            figure.savefig(png, dpi=160)
            encoded = base64.b64encode(png.read_bytes()).decode()
            is_wide = figure.get_figwidth() > 8
            images.append({"caption": draw.__doc__, "data": encoded, "is_wide": is_wide})
    return images


def write_page(report: Report, out: Path) -> Path:
    (out / "figures").mkdir(parents=True, exist_ok=True)
    runs, quality = report.runs, report.quality
    samples = side_by_side(runs, None if quality.empty else quality["metric"].iloc[0])
    pieces = [piece for sample in samples for card in sample["cards"] for piece in card["pieces"]]
    names = dict.fromkeys(name for run in runs if run.member_labels for name in run.worker_names)
    hues = {name: (_FIRST_HUE + _HUE_STEP * number) % 360 for number, name in enumerate(names)}
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        report=report,
        quality_images=_images([figures.quality], quality, out / "figures"),
        images=_images(_FIGURES, runs, out / "figures"),
        samples=samples,
        hues=hues if any(piece.driver for piece in pieces) else {},
        has_drafts=any(piece.drafting for piece in pieces),
    )
    (out / "report.html").write_text(page, "utf-8")
    return out / "report.html"
