"""Decides where the server may listen, and who may call it."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from specfed_mpi.errors import InputError
from specfed_mpi.serve.errors import ApiError
from specfed_mpi.serve.options import API_KEY_VARIABLE


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def bound_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    """The socket does not listen yet, so clients are refused until the models have loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if not api_key and not _is_loopback(str(address[0])):
            raise InputError(
                f"--host {host} would let other machines call the server. "
                f"Put a secret in {API_KEY_VARIABLE}, and give it to clients as their API key."
            )
        # asyncio sends small writes at once only on a socket that names TCP as its protocol.
        door = socket.socket(family, kind, protocol)
        door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        door.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}") from None
    return door


def _names_loopback(host_header: str) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return False
    return name == "localhost" or _is_loopback(name)


def refuse_web_pages(headers: Mapping[str, str], api_key: str | None) -> None:
    """A page in a browser can reach loopback, but it cannot choose these headers."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise ApiError(403, "This server does not answer web pages.")
    # A page whose own domain has been pointed at loopback counts as the server's own to a browser.
    if not api_key and not _names_loopback(headers.get("host", "")):
        raise ApiError(403, "Without an API key, call this server as localhost or 127.0.0.1.")


def check_key(headers: Mapping[str, str], api_key: str | None) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if api_key and not (
        scheme.lower() == "bearer"
        and hmac.compare_digest(given.encode("latin-1"), os.fsencode(api_key))
    ):
        raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
