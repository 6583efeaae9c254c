"""The transport between a coordinator and its sites: gRPC over TLS, with both sides proven."""

import importlib.util
import os

from specfed_mpi.errors import InputError

if not all(map(importlib.util.find_spec, ("grpc", "cryptography"))):
    raise InputError("Sites need two more libraries: pip install 'specfed-mpi[sites]'")
# gRPC would print a line for every failed handshake, and whenever this process starts another.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
