"""Defines the columns of metrics.h5. A test checks that docs/run-folder.md lists the same."""

from typing import NamedTuple

FORMAT_VERSION = 3
FINISH_REASONS = ("stop", "length", "error")
SOURCES = ("none", "draft", "ngram", "worker", "grammar")


class Column(NamedTuple):
    dtype: str
    unit: str
    description: str
    axes: tuple[str, ...] = ()  # These axes follow the first, which counts rows.


_WORKER, _CASE, _CASE_WORKER = ("worker",), ("case",), ("case", "worker")
_KEY = {
    "index": Column("i8", "number", "the prompt's number in the whole input"),
    "sample": Column("i4", "number", "the sample's number for that prompt"),
}
_POSITION = Column("i4", "tokens", "offset in the continuation")

TABLES = {
    "rounds": {
        "attempt": Column("i4", "number", "the job that ran it, in the `attempts` attribute"),
        "seconds": Column("f4", "s", "the whole round, with admission and recording"),
        "draft_seconds": Column("f4", "s", "drafting"),
        "broadcast_seconds": Column("f4", "s", "encoding and sending the request"),
        "wait_seconds": Column("f4", "s", "waiting for the workers' compute"),
        "gather_seconds": Column("f4", "s", "the rest of the wait: replies in transit"),
        "verify_seconds": Column("f4", "s", "verifying, with second asks and any audit"),
        "record_seconds": Column("f4", "s", "writing generations and metrics"),
        "compute_seconds": Column("f4", "s", "each worker's own compute", _WORKER),
        "batch_size": Column("i4", "sequences", "in flight"),
        "gamma": Column("i4", "tokens", "the longest draft scored"),
        "committed_tokens": Column("i4", "tokens", "added to the output"),
        "scored_positions": Column("i4", "positions", "scored by each worker", _WORKER),
        "downlink_bytes": Column("i8", "bytes", "broadcast to each worker", _WORKER),
        "uplink_bytes": Column("i8", "bytes", "sent by each worker, headers included", _WORKER),
        "second_asks": Column("i4", "positions", "asked for again"),
    },
    "positions": _KEY | {
        "position": _POSITION,
        "token": Column("i4", "id", "the generated token"),
        "text_end": Column("i4", "characters", "where the token ends in the text"),
        "from_draft": Column("?", "flag", "a drafted token was accepted here"),
        "source": Column("i1", "code", "from 0 nobody, 1 draft, 2 n-gram, 3 worker, 4 grammar"),
        "draft_position": Column("i2", "tokens", "place in the draft, from 1; 0 if undrafted"),
        "entries": Column("i4", "entries", "token ids sent; -1 for a custom scheme", _WORKER),
        "asks": Column("i1", "count", "asks needed to decide the token"),
        "agrees": Column("i1", "code", "its own choice was the token: 1, 0; -1 unknown", _WORKER),
        "epsilon": Column("f4", "probability", "ε; the paper's protocols only", _WORKER),
        "weights": Column("f4", "share", "the request's; the paper's protocols only", _WORKER),
        "acceptance": Column("f4", "probability", "α without compression; audit only"),
        "audit_epsilon": Column("f4", "probability", "ε; audit only", _CASE_WORKER),
        "audit_local_error": Column("f4", "L1", "a worker's own error; audit only", _CASE_WORKER),
        "audit_bytes": Column("f4", "bytes", "the encoded size; audit only", _CASE_WORKER),
        "audit_bias": Column("f4", "L1", "Δ; audit only", _CASE),
        "audit_acceptance": Column("f4", "probability", "α with compression; audit only", _CASE),
    },
    "sequences": _KEY | {
        "prompt_tokens": Column("i4", "tokens", "for each worker; 0 after an error", _WORKER),
        "generated_tokens": Column("i4", "tokens", "with the end token"),
        "finish_reason": Column("i1", "code", "0 stop, 1 length, 2 error"),
        "first_token_seconds": Column("f4", "s", "from admission to the first token; NaN if none"),
        "seconds": Column("f4", "s", "from admission to the last token"),
    },
    "logprobs": _KEY | {
        "position": _POSITION,
        "token": Column("i4", "id", "the generated token"),
        "logprob": Column("f4", "nats", "the ensemble's"),
        "worker_logprobs": Column("f4", "nats", "each worker's; NaN where it has none", _WORKER),
    },
    "top_logprobs": _KEY | {
        "position": _POSITION,
        "rank": Column("i2", "number", "from 1, the likeliest"),
        "token": Column("i4", "id", "one of the ensemble's likeliest tokens"),
        "logprob": Column("f4", "nats", "the ensemble's"),
    },
}  # fmt: skip
