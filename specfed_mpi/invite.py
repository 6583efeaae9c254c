"""Invites sites, and revokes invitations: `python -m specfed_mpi.invite`."""

import re
import sys
from pathlib import Path

from specfed_mpi.command_line import Parser
from specfed_mpi.errors import InputError, exit_code_of

_DEFAULT_DAYS = 365
_LISTEN_HELP = "what jobs bind (default: --address; for a host's name, its port on every interface)"


def _parser() -> Parser:
    parser = Parser(
        prog="python -m specfed_mpi.invite",
        description="Make the coordinator's keys, and DIR/NAME.invite for each site.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("names", metavar="NAME", nargs="*", help="small letters, digits, - and _")
    add("--out", metavar="DIR", required=True, help="the federation's folder")
    add("--address", metavar="HOST:PORT", help="what sites dial; needed for a new folder")
    add("--listen", metavar="HOST:PORT", help=_LISTEN_HELP)
    add("--days", metavar="N", type=int, help=f"until they expire (default: {_DEFAULT_DAYS})")
    add("--revoke", action="store_true", help="take these sites' invitations back")
    return parser


def _default_listen(host: str, port: int) -> str:
    """A public name may stand for a gateway, or for loopback on its own machine."""
    is_name = host != "localhost" and not re.fullmatch(r"[0-9.]+|\[.*", host)
    return f"{'[::]' if is_name else host}:{port}"


def invite(
    names: list[str], out: Path, address: str | None, listen: str | None, days: int | None
) -> None:
    from specfed_mpi.transport.sites.certificates import LONGEST_DAYS, fingerprint_of
    from specfed_mpi.transport.sites.invitations import FederationFolder, check_name, split_address

    for name in names:
        check_name(name)
    if days is not None and not 1 <= days <= LONGEST_DAYS:
        raise InputError(f"--days must be from 1 to {LONGEST_DAYS}.")
    for given in filter(None, (address, listen)):
        split_address(given)
    if not FederationFolder.exists(out):
        if not address:
            raise InputError(f"{out} is a new federation, so it needs --address HOST:PORT.")
        FederationFolder.create(out, address, _default_listen(*split_address(address)))
    keys = (folder := FederationFolder(out)).keys
    if address not in (None, keys.address):
        raise InputError(
            f"The federation in {out} has --address {keys.address}. "
            "Leave that flag out, or choose another --out."
        )
    for name in names:
        if folder.is_member(name) and not folder.objection(name):
            raise InputError(f"{name} is invited already. To replace that, --revoke it first.")
    if listen:
        folder.listen_on(listen)
    for name in names:
        print(f"Wrote {folder.invite(name, days or _DEFAULT_DAYS)}")
    if names:
        print("An invitation holds a private key. Send it privately, and delete your copy.")
    print(f"Jobs will listen on {keys.listen}, and sites will dial {keys.address}.")
    print(f"The federation's fingerprint is {fingerprint_of(keys.authority)}")


def revoke(names: list[str], out: Path) -> None:
    from specfed_mpi.transport.sites.invitations import FederationFolder

    folder = FederationFolder(out)
    if unknown := [name for name in names if not folder.is_member(name)]:
        raise InputError(f"{unknown[0]} has no invitation in {out}.")
    for name in names:
        folder.revoke(name)
        print(f"Revoked the invitation of {name}.")


def _run(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    if not given.out:
        raise InputError("--out is empty.")
    names, out = list(dict.fromkeys(given.names)), Path(given.out).expanduser()
    if not (names or given.listen):
        raise InputError("Name at least one site. See --help.")
    if not given.revoke:
        invite(names, out, given.address, given.listen, given.days)
    elif given.address or given.listen or given.days is not None:
        raise InputError("--revoke takes only the names and --out.")
    else:
        revoke(names, out)


def main(arguments: list[str]) -> int:
    return exit_code_of(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
