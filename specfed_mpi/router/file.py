"""Writes a router as JSON, and checks every part of such a file when it is read."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from specfed_mpi.errors import InputError
from specfed_mpi.records.atomic import replacing
from specfed_mpi.router.features import BUCKET_COUNT
from specfed_mpi.router.model import Router

_FORMAT, _VERSION = "specfed_mpi router", 1
_LARGEST_NUMBER = 1e6  # No fit comes near this, and no sum of such numbers overflows.


def write_router(router: Router, path: Path) -> None:
    """Stores only the buckets that have a coefficient."""
    buckets = np.flatnonzero(router.coefficients.any(1))
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "workers": router.workers,
        "bias": router.bias.tolist(),
        "buckets": buckets.tolist(),
        "coefficients": router.coefficients[buckets].tolist(),
    }
    with replacing(path) as file:
        file.write(json.dumps(content, allow_nan=False).encode() + b"\n")


def _is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)


def _damage(content: dict[str, Any]) -> str | None:
    """Says what is wrong with a router file's content, if anything is."""
    workers, buckets, rows = (
        content.get(key, "") for key in ("workers", "buckets", "coefficients")
    )

    def is_row(row: Any) -> bool:
        is_numbers = _is_list_of(row, int, float) and all(abs(n) <= _LARGEST_NUMBER for n in row)
        return is_numbers and len(row) == len(workers)

    row_rule = f"a number for each worker, none beyond ±{_LARGEST_NUMBER:,.0f}"
    if not workers or not _is_list_of(workers, str):
        return "'workers' should be a list of names"
    if not is_row(content.get("bias")):
        return f"'bias' should hold {row_rule}"
    are_buckets = _is_list_of(buckets, int) and all(0 <= n < BUCKET_COUNT for n in buckets)
    if not are_buckets or len(set(buckets)) < len(buckets):
        return f"'buckets' should hold different whole numbers from 0 to {BUCKET_COUNT - 1}"
    if not isinstance(rows, list) or len(rows) != len(buckets) or not all(map(is_row, rows)):
        return f"'coefficients' should hold, for each bucket, {row_rule}"
    return None


def _models(workers: list[str]) -> list[str]:
    """A name's revision, and the way that its path is typed, do not make it another worker."""
    return [os.path.normpath(os.path.expanduser(name.partition("@")[0])) for name in workers]


def _content(path: str | Path) -> dict[str, Any] | None:
    """Returns None for a file that does not call itself a router."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the router {path}: {error.strerror}.") from None
    except ValueError, RecursionError:
        return None
    return content if isinstance(content, dict) and content.get("format") == _FORMAT else None


def check_destination(path: Path) -> None:
    """A router may replace an earlier router or an empty file, and nothing else."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _content(path))):
        raise InputError(f"{path} exists, and is not a router's file. Choose another --out.")


def read_router(path: str | Path, workers: list[str]) -> Router:
    """Reads a router's file, and refuses one that is damaged or was fitted for other workers."""
    if not (content := _content(path)):
        raise InputError(
            f"{path} is not a router's file. Make one with python -m specfed_mpi.router."
        )
    if content.get("version") != _VERSION:
        raise InputError(
            f"The router {path} has version {content.get('version')!r}, and this release reads "
            f"version {_VERSION}. Fit it again, or upgrade specfed_mpi."
        )
    if damage := _damage(content):
        raise InputError(f"The router {path} is damaged: {damage}.")
    if _models(content["workers"]) != _models(workers):
        raise InputError(
            f"The router {path} was fitted for the workers {' '.join(content['workers'])}, in "
            f"that order, and this job has {' '.join(workers)}. Use those, or fit another router."
        )
    coefficients = np.zeros((BUCKET_COUNT, len(workers)))
    coefficients[content["buckets"]] = np.reshape(content["coefficients"], (-1, len(workers)))
    return Router(content["workers"], np.array(content["bias"], np.float64), coefficients)
