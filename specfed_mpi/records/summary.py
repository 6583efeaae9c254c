"""Computes a run's totals from its files in bounded memory."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.manifest import Manifest
from specfed_mpi.records.metrics import Columns, read_blocks
from specfed_mpi.records.schema import FINISH_REASONS

FILE_NAME = "summary.json"
BOUND_TOLERANCE = 1e-5
_ROUND_TOTALS = ["seconds", "uplink_bytes", "downlink_bytes", "scored_positions", "second_asks"]


def _float16_rounding(block: Columns) -> Any:
    """Returns the most L1 error that 16-bit values add, as [positions, workers].

    A value is off by 2⁻¹¹ of itself, or by 2⁻²⁵ if it is tiny, and rescaling can double that.
    A custom scheme has -1 entries, and an ε that already covers its rounding.
    """
    entries = block["entries"]
    return 2 * (2.0**-11 + entries * 2.0**-25 / (1 - block["epsilon"]).clip(1e-6)) * (entries > 0)


def _position_terms(block: Columns, settings: dict[str, Any]) -> Columns:
    """Returns a value for each position, under each name. Their sums make the summary."""

    def weighted(values: Any) -> Any:
        """Sums [positions, ..., workers] over the workers, by their weights."""
        return np.einsum("p...w,pw->p...", values, block["weights"])

    terms = {
        "count": np.ones(len(block["token"])),
        "accepted": block["from_draft"],
        "drafted": block["source"] > 0,
    }
    if "epsilon" in block:
        terms["mean_epsilon"] = weighted(block["epsilon"])
        terms["bias_bound"] = 2 * terms["mean_epsilon"]
        if settings["uplink_dtype"] == "float16":
            terms["bias_bound"] += weighted(_float16_rounding(block))
    if "acceptance" in block:
        epsilon, bias = weighted(block["audit_epsilon"]), block["audit_bias"]  # [positions, cases]
        signed = block["audit_acceptance"] - block["acceptance"][:, None]
        local = block["audit_local_error"] - 2 * block["audit_epsilon"]
        excess = np.maximum.reduce([bias - 2 * epsilon, abs(signed) - bias / 2, local.max(-1)])
        terms |= {
            "epsilon": epsilon,
            "bias": bias,
            "acceptance_shift": abs(signed),
            "signed_acceptance_shift": signed,
            "bytes": block["audit_bytes"].mean(-1),
            "violations": excess > BOUND_TOLERANCE,
            "acceptance": block["acceptance"],
        }
    return terms


def summarize(folder: Path, manifest: Manifest) -> dict[str, Any]:
    reasons, tokens, empty = Counter(dict.fromkeys(FINISH_REASONS, 0)), 0, 0
    for row in read_generations(folder):
        reasons[row["finish_reason"]] += 1
        tokens += len(row["token_ids"])
        empty += row["finish_reason"] != "error" and not row["text"].strip()
    rounds: dict[str, float] = defaultdict(float)
    for block in read_blocks(folder, "rounds", _ROUND_TOTALS):
        for name, values in block.items():
            rounds[name] += values.sum(dtype=np.float64).item()
    sums: dict[str, Any] = defaultdict(int)
    for block in read_blocks(folder, "positions"):
        for name, values in _position_terms(block, manifest["settings"]).items():
            sums[name] = sums[name] + values.sum(0, dtype=np.float64)
    count = sums["count"]
    summary: dict[str, Any] = {
        "generated_tokens": tokens,
        "generation_seconds": rounds.pop("seconds", 0.0),
        "load_seconds": sum(attempt["load_seconds"] for attempt in manifest["attempts"]),
        "finish_reasons": {reason: number for reason, number in reasons.items() if number},
        "empty_outputs": empty,
        "acceptance_rate": sums["accepted"] / sums["drafted"] if sums["drafted"] else None,
        **{name: int(rounds[name]) for name in _ROUND_TOTALS[1:]},
    }
    if "mean_epsilon" in sums:
        summary |= {name: sums[name] / count for name in ("mean_epsilon", "bias_bound")}
    if "acceptance" in sums:
        means = ("epsilon", "bias", "acceptance_shift", "signed_acceptance_shift", "bytes")
        summary["audited_positions"] = int(count)
        summary["dense_acceptance"] = sums["acceptance"] / count
        summary["audit"] = [
            case
            | {name: sums[name][number] / count for name in means}
            | {"violations": int(sums["violations"][number])}
            for number, case in enumerate(manifest["audit_cases"])
        ]
    return summary
