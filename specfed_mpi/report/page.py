"""One self-contained HTML page, with its figures also as files."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from specfed_mpi.errors import printable
from specfed_mpi.report import figures
from specfed_mpi.report.runs import Run
from specfed_mpi.report.samples import side_by_side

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
_A_COLUMN_PER_RUN = ("Differences", "Speed")  # they have many figures and few runs
_NOTES = {
    "Likelihood": "Lower is better. Intervals are 95%, from resampling prompts.",
    "Weights": "For --combine mean. The gain, in bits per byte, is measured on prompts that the "
    "weights were not fitted on.",
    "Quality": "Intervals are 95%: Wilson's for right-or-wrong scores, and from resampling prompts "
    "for the others. A run differs from the first where p is below 0.05, or its paired interval "
    "excludes 0.",
    "Agreement": "How often the token that a worker would have drawn alone was the ensemble's.",
}


def formatted(title: str, table: pd.DataFrame) -> pd.DataFrame:
    def cell(value: Any) -> str:
        if pd.isna(value):
            return "-"
        if isinstance(value, str):
            return printable(value)
        digits = 4 if title in ("Likelihood", "Weights") else 3
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}g}"

    table = table.drop(columns="signature", errors="ignore").dropna(axis=1, how="all")
    table = table.map(cell).rename(index=printable).rename_axis(None)
    return table.T if title in _A_COLUMN_PER_RUN else table


def signatures(quality: pd.DataFrame) -> list[str]:
    pairs = () if quality.empty else zip(quality["metric"], quality["signature"], strict=True)
    return [f"{metric}: {signature}" for metric, signature in dict(pairs).items()]


def _images(draws: Any, data: Any, folder: Path) -> list[dict[str, Any]]:
    images = []
    draw: Callable[[Any], Any]
    for draw in draws:
        pdf, png = (folder / f"{draw.__name__}.{suffix}" for suffix in ("pdf", "png"))
        for path in (pdf, png):
            path.unlink(missing_ok=True)  # an earlier report's figure must not pass for this one's
        if figure := draw(data):
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
                figure.savefig(pdf)
            figure.savefig(png, dpi=160)
            encoded, is_wide = (
                base64.b64encode(png.read_bytes()).decode(),
                figure.get_figwidth() > 8,
            )
            images.append({"caption": draw.__doc__, "data": encoded, "is_wide": is_wide})
    return images


def write_page(
    runs: list[Run], tables: dict[str, pd.DataFrame], verdict: str | None, out: Path
) -> Path:
    (out / "figures").mkdir(parents=True, exist_ok=True)
    quality, notes = tables["Quality"], {title: [note] for title, note in _NOTES.items()}
    notes["Quality"].append("; ".join(signatures(quality)))
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        verdict=verdict,
        tables={
            title: formatted(title, table) for title, table in tables.items() if not table.empty
        },
        notes=notes,
        quality_images=_images([figures.quality], quality, out / "figures"),
        images=_images(_FIGURES, runs, out / "figures"),
        samples=side_by_side(runs, None if quality.empty else quality["metric"].iloc[0]),
        has_drafts=any(run.summary["acceptance_rate"] is not None for run in runs),
        runs=runs,
    )
    (out / "report.html").write_text(page, "utf-8")
    return out / "report.html"
