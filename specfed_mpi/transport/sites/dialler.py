"""A site's end of the stream. The site dials out, so it opens no port."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

import grpc

import specfed_mpi
from specfed_mpi.transport.sites.certificates import COORDINATOR_NAME
from specfed_mpi.transport.sites.channel import METHOD, RELEASE_KEY, SERVICE, Ending, options
from specfed_mpi.transport.sites.frames import quoted
from specfed_mpi.transport.sites.invitations import Invitation

_OPTIONS: dict[str, int | str] = {
    "grpc.ssl_target_name_override": COORDINATOR_NAME,
    "grpc.min_reconnect_backoff_ms": 5_000,  # An attempt to connect may take this long.
    "grpc.use_local_subchannel_pool": 1,  # No attempt waits out an earlier one's back-off.
    "grpc.service_config_disable_resolution": 1,
    "grpc.enable_retries": 0,
}
# gRPC gives one status for every failure to connect, so only its text tells them apart.
_SIGNS_OF_A_STRANGER = ("CERTIFICATE_VERIFY_FAILED", "certificate signature", "WRONG_VERSION")


class Hangup(NamedTuple):
    """How a stream ended. `ending` is None if the coordinator did not end it."""

    ending: Ending | None
    reason: str


def _hangup(error: grpc.RpcError) -> Hangup:
    code, details = error.code(), quoted(error.details())
    if code in (Ending.REFUSED.value, Ending.BARRED.value):
        return Hangup(Ending(code), details)
    if any(sign in details for sign in _SIGNS_OF_A_STRANGER):
        return Hangup(None, "what answers there is not this federation's coordinator")
    return Hangup(None, "no job is running" if "Connection refused" in details else details)


def dial(invitation: Invitation, answer: Callable[[bytes], bytes]) -> Hangup:
    """Connects once, and sends back what `answer` makes of each frame until the stream ends."""
    pems = invitation.authority, *invitation.identity
    credentials = grpc.ssl_channel_credentials(*(pem.encode() for pem in pems))
    outbox, target = SimpleQueue[bytes | None](), f"dns:///{invitation.address}"
    with grpc.secure_channel(target, credentials, options(_OPTIONS)) as channel:
        join = channel.stream_stream(f"/{SERVICE}/{METHOD}")
        try:
            release = [(RELEASE_KEY, specfed_mpi.__version__)]
            for frame in join(iter(outbox.get, None), metadata=release):
                outbox.put(answer(frame))
        except grpc.RpcError as error:
            return _hangup(error)
        finally:
            outbox.put(None)
    return Hangup(Ending.JOB_ENDED, "")
