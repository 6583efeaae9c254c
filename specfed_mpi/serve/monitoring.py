"""The server's metrics, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "specfed_requests", "Requests for completions, by status", ["status"], registry=registry
        )
        self.tokens = Counter(
            "specfed_tokens", "Tokens of finished requests", ["kind"], registry=registry
        )
        self.open_samples = Gauge(
            "specfed_open_samples", "Samples that are running or waiting", registry=registry
        )
        self.first_token_seconds = Histogram(
            "specfed_first_token_seconds",
            "Time to the first text of a streamed request",
            buckets=_SECONDS,
            registry=registry,
        )
        self.request_seconds = Histogram(
            "specfed_request_seconds",
            "Time to the end of a finished request",
            buckets=_SECONDS,
            registry=registry,
        )
