"""The gRPC settings that both ends share. A site holds one stream of frames open for a job."""

from enum import Enum

from grpc import StatusCode

from specfed_mpi.transport.sites.frames import MOST_FRAME_BYTES

SERVICE, METHOD = "specfed.Federation", "Join"
RELEASE_KEY = "specfed-release"

_OPTIONS = {
    "grpc.max_receive_message_length": MOST_FRAME_BYTES,
    # A firewall may drop a connection without a word, so each side pings the other.
    "grpc.keepalive_time_ms": 5_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 1_000,
    # Probing for a window's size would add a ping to most rounds, so the window is fixed.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2**22,
}


class Ending(Enum):
    """Why the coordinator has closed a stream. Each value is the stream's gRPC status."""

    JOB_ENDED = StatusCode.OK
    REFUSED = StatusCode.ABORTED  # The site may try again.
    BARRED = StatusCode.PERMISSION_DENIED  # The site's process has no more use, and should end.


def options(more: dict[str, int | str]) -> list[tuple[str, int | str]]:
    return list((_OPTIONS | more).items())
