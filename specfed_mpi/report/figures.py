"""Each function draws one figure, or returns None if the runs have no data for it.

The page shows each function's docstring as the figure's caption.
"""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from specfed_mpi.report import tables
from specfed_mpi.report.runs import Run

_MARKERS = "osD^vP"
_ROUNDING = 1e-6  # The bias axes are linear below float32's noise, so that zero has a place.


def _plain(text: str, width: int = 30) -> str:
    """matplotlib reads $…$ as mathematics, and hides legend entries that start with _."""
    return textwrap.fill("\u200b" * text.startswith("_") + text, width).replace("$", r"\$")


def _panels(count: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((max(6.6, 3.3 * columns), height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def _bar_panels(labels: list[str], count: int = 1) -> tuple[Figure, list[Any]]:
    figure, panels = _panels(count, 1.5 + 0.45 * len(labels), sharey=True)
    panels[0].set_yticks(range(len(labels)), [_plain(label) for label in labels])
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    return figure, panels


def _legend(figure: Figure, columns: int = 3) -> Figure:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize="small",
    )
    return figure


def _timed(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.has_true_times]


def speed(runs: list[Run]) -> Figure | None:
    """Longer bars are faster runs. A dot is the median wait for a sample's first token, and its
    line spans the 5th to the 95th percentile."""
    if not (runs := _timed(runs)):
        return None
    has_first = any(run.sequences["first_token_seconds"].notna().any() for run in runs)
    figure, (rate, *others) = _bar_panels([run.label for run in runs], 1 + has_first)
    rate.bar_label(
        rate.barh(range(len(runs)), tables.speed_table(runs)["tokens/s"]), fmt="%.1f", padding=2
    )
    rate.margins(x=0.2)
    rate.set_xlabel("tokens/s")
    for first in others:
        for row, run in enumerate(runs):
            low, middle, high = run.sequences["first_token_seconds"].quantile([0.05, 0.5, 0.95])
            first.plot([low, high], [row, row], "C0-", middle, row, "C0o")
        first.set(xlabel="time to first token (s)", xlim=0)
    return figure


def round_time(runs: list[Run]) -> Figure | None:
    """Each bar splits the time for one token into the stages of a round."""
    if not (runs := _timed(runs)):
        return None
    figure, (axes,) = _bar_panels([run.label for run in runs])
    tokens = np.array([max(run.rounds["committed_tokens"].sum(), 1) for run in runs])
    left = np.zeros(len(runs))
    for stage, seconds in pd.DataFrame(map(tables.stage_seconds, runs)).items():
        axes.barh(range(len(runs)), 1000 * seconds / tokens, left=left, label=stage)
        left += 1000 * seconds / tokens
    axes.set(xlabel="ms per token", xlim=(0, 1.05 * max(*left, 1e-3)))
    return _legend(figure, 4)


def workers(runs: list[Run]) -> Figure | None:
    """The left bars show how long each worker computed. The right bars show how much of the
    waiting was for it, as the slowest worker of a round."""
    if not (runs := _timed(runs)):
        return None
    figure, panels = _bar_panels([run.label for run in runs], 2)
    colors: dict[str, str] = {}
    for axes, column in zip(panels, ["compute (s)", "share of the wait as slowest"], strict=True):
        for row, run in enumerate(runs):
            left = 0.0
            for _, worker in tables.worker_table([run]).fillna(0).iterrows():
                name = _plain(f"worker {worker['worker']}: {Path(worker['model']).name}", 40)
                color = colors.setdefault(name, f"C{len(colors)}")
                axes.barh(row, worker[column], left=left, color=color, label=name)
                left += worker[column]
        axes.set_xlabel(column)
    return _legend(figure, 2)


def acceptance(runs: list[Run]) -> Figure | None:
    """The left lines show how often a drafted token was accepted, once those before it were. The
    right lines show how many tokens a round added; further right is better."""
    if all(run.summary["acceptance_rate"] is None for run in runs):
        return None
    figure, (by_place, per_round) = _panels(2, 3.4)
    for number, run in enumerate(runs):
        positions = run.table("positions", ["draft_position", "from_draft"])
        checked = positions[positions["draft_position"] > 0].groupby("draft_position")["from_draft"]
        rates = checked.mean()[checked.size() >= min(10, checked.size().max())]
        style = {"color": f"C{number}", "label": _plain(run.label)}
        by_place.plot(rates.index, rates, marker=_MARKERS[number % len(_MARKERS)], **style)
        if len(gains := tables.tokens_per_round(run)):
            values, counts = np.unique(gains, return_counts=True)
            per_round.ecdf(values, weights=counts, **style)
    by_place.set(xlabel="draft position", ylabel="acceptance", ylim=(0, 1.05))
    by_place.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    per_round.set(xlabel="tokens per sequence in a round", ylabel="share of rounds, cumulative")
    return _legend(figure, 2)


def uplink(runs: list[Run]) -> Figure:
    """The dark bars are the bytes that the workers sent for each token. The grey bars are what
    their whole distributions would have taken. The scale is logarithmic."""
    table = tables.speed_table(runs)
    figure, (axes,) = _bar_panels([run.label for run in runs])
    rows, dense = range(len(runs)), table["bytes/token"] * table["times fewer than dense"]
    axes.barh(rows, dense, color="0.88", label="whole distributions, in float32")
    axes.bar_label(
        axes.barh(rows, table["bytes/token"], 0.5, label="sent"), fmt="{:,.0f}", padding=2
    )
    axes.set(
        xscale="log", xlabel="bytes from the workers per token", xlim=(1, 6 * dense.fillna(1).max())
    )
    return _legend(figure)


def _against_k(runs: list[Run], column: str, name: str, factor: int, bound: str) -> Figure | None:
    if not (audited := [run for run in runs if run.summary.get("audit")]):
        return None
    figure, panels = _panels(len(audited), 3.5, sharey=True)
    temperatures_differ = len({run.settings["temperature"] for run in audited}) == len(audited)
    for axes, run in zip(panels, audited, strict=True):
        table = tables.audit_table([run])
        for number, (protocol, cases) in enumerate(table.groupby("protocol", sort=False)):
            cases, color = cases.sort_values("k"), f"C{number}"
            if number != 1:  # The paper's two reconstructions share ε.
                style = (
                    {"color": "0.3", "label": bound}
                    if not number
                    else {"color": color, "label": f"{bound}, {_plain(protocol)}"}
                )
                axes.plot(
                    cases["k"], factor * cases["epsilon"], "--", linewidth=1, zorder=3, **style
                )
            axes.plot(
                cases["k"],
                cases[column],
                _MARKERS[number] + "-",
                color=color,
                fillstyle="none",
                label=_plain(protocol),
            )
        title = f"temperature {run.settings['temperature']:g}" if temperatures_differ else run.label
        axes.set(
            xscale="log", xlabel=f"K (of {run.manifest['vocabulary_size']:,})", title=_plain(title)
        )
    _bias_axis(panels[0], name)
    return _legend(figure)


def _bias_axis(axes: Any, name: str) -> None:
    axes.set_yscale("symlog", linthresh=_ROUNDING, linscale=0.5)
    axes.set(ylabel=name, ylim=(-_ROUNDING / 2, 3))


def bias(runs: list[Run]) -> Figure | None:
    """The lines show how far the ensemble's distribution moves when each worker sends only its K
    likeliest tokens. They should stay under the paper's bound, which is dashed."""
    return _against_k(runs, "bias", "mean bias Δ (L1)", 2, "bound 2ε")


def acceptance_shift(runs: list[Run]) -> Figure | None:
    """The lines show how far the same compression moves the chance that a drafted token is
    accepted. They should stay under the paper's bound, which is dashed."""
    return _against_k(runs, "acceptance_shift", "mean |shift of α|", 1, "bound ε")


def bias_against_bytes(runs: list[Run]) -> Figure | None:
    """A protocol is better the lower and the further left it lies. Lines come from audits; a
    lossy run without an audit is drawn at its upper bound."""
    points = [run for run in runs if run.summary["scored_positions"] and "audit" not in run.summary]
    audit = tables.audit_table(runs)
    if audit.empty and not any(run.summary.get("bias_bound") for run in points):
        return None
    figure, (axes,) = _panels(1, 4.4)
    colors = {"renormalize": "C0", "redistribute": "C1", "exact": "C3", "dense": "0.2"}
    if not audit.empty:
        styles = dict(zip(audit.index.unique(), ["-", "--", ":", "-."] * len(runs), strict=False))
        for (label, protocol), cases in audit.groupby(["run", "protocol"], sort=False):
            name = f"{protocol}, {label}" if len(styles) > 1 else protocol
            cases, color = cases.sort_values("bytes"), colors.get(protocol, "C2")
            axes.plot(
                cases["bytes"],
                cases["bias"],
                "." + styles[label],
                color=color,
                label=_plain(name, 40),
            )
    for run in points:
        protocol, bound = run.settings["protocol"], run.summary.get("bias_bound", 0.0)
        if protocol != "dense" or bound:
            style = {
                "color": colors.get(protocol, "C2"),
                "markersize": 9,
                "fillstyle": "none" if bound else "full",
            }
            name = _plain(f"{Path(protocol).name}{' run (bound)' if bound else ''}", 40)
            axes.plot(
                tables.bytes_per_position(run), bound, "v" if bound else "*", label=name, **style
            )
    sizes = [
        tables.bytes_per_position(run)
        for run in points
        if run.settings["protocol"] == "dense" and not run.summary["bias_bound"]
    ]
    sizes = sizes or [tables.dense_bytes(runs[0])]
    axes.plot(sizes, [0] * len(sizes), "s", color=colors["dense"], label="dense")
    axes.set(xscale="log", xlabel="uplink bytes per position and worker")
    _bias_axis(axes, "mean bias Δ (L1)")
    return _legend(figure, 2)


def quality(table: pd.DataFrame) -> Figure | None:
    """Each dot is a score against the references, and its line is the 95% interval."""
    if table.empty:
        return None
    figure, panels = _bar_panels(list(table.index.unique()), table["metric"].nunique())
    for axes, (metric, scores) in zip(panels, table.groupby("metric", sort=False), strict=True):
        axes.hlines(range(len(scores)), scores["low"], scores["high"])
        axes.plot(scores["score"], range(len(scores)), "o")
        axes.set_xlabel({"bleu": "BLEU", "chrf": "chrF", "f1": "F1"}.get(metric, f"{metric} (%)"))
    return figure
