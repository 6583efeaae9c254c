"""The tables of what runs cost, and of their settings and audits, as data frames."""

from typing import Any

import numpy as np
import pandas as pd

from specfed_mpi.records.folder import is_finished
from specfed_mpi.report.runs import Run, differing_settings, shown_setting

STAGES = {
    "draft_seconds": "drafting",
    "broadcast_seconds": "broadcast",
    "wait_seconds": "workers' compute",
    "gather_seconds": "gather",
    "verify_seconds": "verifying",
    "record_seconds": "recording",
}


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else np.nan


def bytes_per_position(run: Run) -> float:
    return _ratio(run.summary["uplink_bytes"], run.summary["scored_positions"])


def dense_bytes(run: Run) -> int:
    """Returns the size of one worker's whole distribution in float32, with its header."""
    return 4 * int(run.manifest["vocabulary_size"]) + 8


def tokens_per_round(run: Run) -> Any:
    """Returns the tokens that a sequence gained, for each round that added any."""
    rounds = run.rounds[run.rounds["committed_tokens"] > 0]
    return rounds["committed_tokens"] / rounds["batch_size"]


def settings_table(runs: list[Run]) -> pd.DataFrame:
    """Gives every setting in which the runs differ."""
    runs = [run for run in runs if not run.is_member]
    names = differing_settings(runs)
    rows = [{name: shown_setting(run, name) or None for name in names} for run in runs]
    return pd.DataFrame(rows, index=[run.label for run in runs])


def speed_table(runs: list[Run]) -> pd.DataFrame:
    """Gives each run's counts, speed and traffic. Times that a warm cache flatters are NaN."""
    rows = {}
    for run in runs:
        summary, committed = run.summary, run.rounds["committed_tokens"].sum()
        per_token = _ratio(summary["uplink_bytes"], committed)
        rows[run.label] = {
            "state": "finished" if is_finished(run.folder) else "unfinished",
            "samples": sum(summary["finish_reasons"].values()),
            "cut by length": summary["finish_reasons"].get("length", 0),
            "empty": summary["empty_outputs"],
            "errors": summary["finish_reasons"].get("error", 0),
            "tokens": summary["generated_tokens"],
            "tokens/s": _ratio(committed, summary["generation_seconds"]),
            "first token (median s)": run.sequences["first_token_seconds"].dropna().median(),
            "acceptance": summary["acceptance_rate"],
            "tokens/round": tokens_per_round(run).mean(),
            "bytes/token": per_token,
            "bytes/position": bytes_per_position(run),
            "times fewer than dense": _ratio(dense_bytes(run), bytes_per_position(run)),
            "bias bound": summary.get("bias_bound", 0.0),
        }
        if not run.has_true_times:
            rows[run.label] |= dict.fromkeys(["tokens/s", "first token (median s)"], np.nan)
    return pd.DataFrame.from_dict(rows, orient="index")


def stage_seconds(run: Run) -> dict[str, float]:
    seconds = {name: float(run.rounds[column].sum()) for column, name in STAGES.items()}
    return seconds | {"other": max(float(run.rounds["seconds"].sum()) - sum(seconds.values()), 0)}


def worker_table(runs: list[Run]) -> pd.DataFrame:
    """Shows whom the others waited for: a round's wait counts against its slowest worker."""
    rows = []
    for run in runs:
        compute = run.rounds.filter(like="compute_seconds").to_numpy()
        waits, slowest = run.rounds["wait_seconds"].to_numpy(), compute.argmax(1)
        hosts = run.manifest["attempts"][-1]["hosts"]
        for worker, model in enumerate(run.manifest["workers"]):
            if run.is_member_folder and not run.settings["weights"][worker]:
                continue
            rows.append(
                {
                    "run": run.label,
                    "worker": worker + 1,
                    "host": hosts[worker + 1],
                    "model": model["name"],
                    "compute (s)": compute[:, worker].sum() if run.has_true_times else np.nan,
                    "share of the wait as slowest": _ratio(
                        waits[slowest == worker].sum(), waits.sum()
                    ),
                    "uplink (bytes)": run.rounds[f"uplink_bytes_{worker + 1}"].sum(),
                }
            )
    return pd.DataFrame(rows).set_index("run")


def audit_table(runs: list[Run]) -> pd.DataFrame:
    """Gives means over the generated positions, for each audited run, K and reconstruction."""
    rows = [
        {"run": run.label, "temperature": run.settings["temperature"], **case}
        | {"positions": run.summary["audited_positions"]}
        for run in runs
        for case in run.summary.get("audit", [])
    ]
    return pd.DataFrame(rows).set_index("run") if rows else pd.DataFrame()
