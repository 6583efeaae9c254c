"""One self-contained HTML page, with its figures also as files."""

import base64
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from specfed_mpi.errors import printable
from specfed_mpi.records.generations import read_generations
from specfed_mpi.report import figures
from specfed_mpi.report.runs import Run

_SAMPLES = 5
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


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    def cell(value: Any) -> str:
        if pd.isna(value):
            return "-"
        if isinstance(value, str):
            return printable(value)
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    return table.map(cell).rename(index=printable).rename_axis(None)


def _samples(run: Run) -> Iterator[dict[str, Any]]:
    """The first generations, cut into pieces by how each token came about."""
    rows = list(islice(read_generations(run.folder), _SAMPLES))
    positions = run.table("positions", ["index", "sample", "text_end", "from_draft", "source"])
    for row in rows:
        own = positions[
            (positions["index"] == row["index"]) & (positions["sample"] == row["sample"])
        ]
        pieces, start = [], 0
        for end, accepted, source in zip(
            own["text_end"], own["from_draft"], own["source"], strict=True
        ):
            pieces.append(
                ("drafted" if accepted else "corrected" if source else "", row["text"][start:end])
            )
            start = end
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
        yield row | {"prompt": prompt, "pieces": [*pieces, ("", row["text"][start:])]}


def write_page(runs: list[Run], tables: dict[str, pd.DataFrame], out: Path) -> Path:
    (out / "figures").mkdir(parents=True, exist_ok=True)
    drawn: list[tuple[Any, Any]] = [(draw, draw(runs)) for draw in _FIGURES]
    drawn.append((figures.quality, figures.quality(tables["Quality"])))
    images = []
    for draw, figure in drawn:
        pdf, png = (out / "figures" / f"{draw.__name__}.{suffix}" for suffix in ("pdf", "png"))
        for path in (pdf, png):
            path.unlink(missing_ok=True)  # an earlier report's figure must not pass for this one's
        if figure:
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
                figure.savefig(pdf)
            figure.savefig(png, dpi=160)
            data = base64.b64encode(png.read_bytes()).decode()
            images.append(
                {"caption": draw.__doc__, "data": data, "is_wide": figure.get_figwidth() > 8}
            )
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        tables={title: formatted(table) for title, table in tables.items() if not table.empty},
        images=images,
        runs=[(run, list(_samples(run))) for run in runs],
    )
    (out / "report.html").write_text(page, "utf-8")
    return out / "report.html"
