"""Every figure's plotted values, against the run's files as h5py and json read them."""

import numpy as np
import pytest

from specfed_mpi import report
from specfed_mpi.report import figures


@pytest.fixture(scope="module")
def jobs(world, zoo, tmp_path_factory):
    references = tmp_path_factory.mktemp("figures") / "references.txt"
    references.write_text("\n".join(zoo.prompts))
    job = zoo.job | {"references": references}
    return [
        world.run(**job, gamma=3, batch_size=1, samples=3),
        world.run(**job, protocol="dense", audit_k=[30, 3]),
        world.run(**job, protocol="dense", uplink_dtype="float16"),
    ]


@pytest.fixture(scope="module")
def runs(jobs):
    return report.load_runs(job.folder for job in jobs)


def widths(bars):
    return pytest.approx([bar.get_width() for bar in bars], rel=1e-4, abs=1e-9)


def points(line):
    return pytest.approx(line.get_xydata(), rel=1e-4, abs=1e-9)


def test_speed(jobs, runs):
    rate, first = figures.speed(runs).axes
    speeds = [sum(map(len, job.tokens)) / job.table("rounds")["seconds"].sum() for job in jobs]
    assert speeds == widths(rate.patches)
    for row, job in enumerate(jobs):
        low, middle, high = np.percentile(
            job.table("sequences")["first_token_seconds"], [5, 50, 95]
        )
        assert np.array([[low, row], [high, row]]) == points(first.lines[2 * row])
        assert np.array([[middle, row]]) == points(first.lines[2 * row + 1])


def test_round_time(jobs, runs):
    *stages, other = figures.round_time(runs).axes[0].containers

    def per_token(column):
        return [1000 * j.table("rounds")[column].sum() / sum(map(len, j.tokens)) for j in jobs]

    names = ["draft", "broadcast", "wait", "gather", "verify", "record"]
    for name, bars in zip(names, stages, strict=True):
        assert per_token(f"{name}_seconds") == widths(bars)
    ends = [bar.get_x() + bar.get_width() for bar in other]
    assert ends == pytest.approx(per_token("seconds"), rel=0.05)


def test_workers(jobs, runs):
    compute, slowest = figures.workers(runs).axes
    seconds, shares = [], []
    for job in jobs:
        each, waits = (job.table("rounds")[name] for name in ("compute_seconds", "wait_seconds"))
        seconds += list(each.sum(0))
        shares += list(np.bincount(each.argmax(1), waits, 2) / waits.sum())
    assert seconds == widths(compute.patches) and shares == widths(slowest.patches)


def test_acceptance(jobs, runs):
    by_place, per_round = figures.acceptance(runs).axes
    for job, rates, curve in zip(jobs, by_place.lines, per_round.lines, strict=True):
        positions, rounds = job.table("positions"), job.table("rounds")
        assert len(rates.get_xydata()) > 1
        for place, rate in rates.get_xydata():
            checked = positions["from_draft"][positions["draft_position"] == place]
            assert rate == pytest.approx(checked.mean())
        gains = rounds["committed_tokens"] / rounds["batch_size"]
        steps = [[gain, (gains <= gain).mean()] for gain in np.unique(gains)]
        assert np.array([[gains.min(), 0], *steps]) == points(curve)
        assert curve.get_ydata()[-1] == pytest.approx(1)


def test_uplink(jobs, runs):
    dense, sent = figures.uplink(runs).axes[0].containers

    def per_token(column):
        return np.array([j.table("rounds")[column].sum() / sum(map(len, j.tokens)) for j in jobs])

    assert list(per_token("uplink_bytes")) == widths(sent)
    assert list(per_token("scored_positions") * (4 * 300 + 8)) == widths(dense)


def audited(job):
    """Means by [K = 3, 30; reconstruction]."""
    table = job.table("positions")
    columns = {
        "epsilon": table["audit_epsilon"].mean(-1),
        "bytes": table["audit_bytes"].mean(-1),
        "bias": table["audit_bias"],
        "acceptance_shift": abs(table["audit_acceptance"] - table["acceptance"][:, None]),
    }
    return {name: values.mean(0).reshape(2, 2)[::-1] for name, values in columns.items()}


@pytest.mark.parametrize(("name", "factor"), [("bias", 2), ("acceptance_shift", 1)])
def test_against_k(jobs, runs, name, factor):
    bound, *curves = getattr(figures, name)(runs).axes[0].lines
    means = audited(jobs[1])
    assert np.c_[[3, 30], factor * means["epsilon"][:, 0]] == points(bound)
    assert [curve.get_label() for curve in curves] == ["renormalize", "redistribute"]
    for number, curve in enumerate(curves):
        assert np.c_[[3, 30], means[name][:, number]] == points(curve)


def test_bias_against_bytes(jobs, runs):
    lines = {line.get_label(): line for line in figures.bias_against_bytes(runs).axes[0].lines}
    means = audited(jobs[1])
    for number, name in enumerate(["renormalize", "redistribute"]):
        assert np.c_[means["bytes"][:, number], means["bias"][:, number]] == points(lines[name])
    for job, name, bias in [
        (jobs[0], "exact", 0),
        (jobs[2], "dense run (bound)", 2 * (2**-11 + 300 * 2**-25)),
    ]:
        rounds = job.table("rounds")
        size = rounds["uplink_bytes"].sum() / rounds["scored_positions"].sum()
        assert np.array([[size, bias]]) == points(lines[name])
    assert np.array([[4 * 300 + 8, 0]]) == points(lines["dense"])


def test_quality(runs):
    table = report.quality_table(runs, ["chrf", "exact"])
    for axes, metric in zip(figures.quality(table).axes, ["chrf", "exact"], strict=True):
        scores = table[table["metric"] == metric]
        assert np.c_[scores["score"], range(3)] == points(axes.lines[0])
        spans = np.array(axes.collections[0].get_segments())[:, :, 0]
        assert spans == pytest.approx(scores[["low", "high"]].to_numpy())
        assert (spans[:, 1] > 0).all()
