"""Shares cores and memory among the ranks. Machines and footprints are listed by rank."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from specfed_mpi.errors import InputError
from specfed_mpi.models.passes.cache import blocks_for
from specfed_mpi.settings import LOSSY_PROTOCOLS, Settings
from specfed_mpi.system.machine import Machine

if TYPE_CHECKING:
    from specfed_mpi.transport.sites.frames import Offer

_WORKING_BYTES = 300 * 2**20  # Each model needs this much for activations and compiled kernels.
_CACHE_SHARE = 0.7  # The caches get this share of the memory that the models leave free.
# A runner keeps two recurrent states of each sequence even past its budget. It needs a few more
# to roll back without running rows again.
_FORCED_STATES, _LEAST_STATES = 2, 5
_TOY_BYTES = 2**24  # A model with fewer bytes of weights than this counts as a toy.
_LARGEST_SHARE = 0.55  # Workers split their cores only if none has more of their total size.
_CHUNK_COPIES = 5  # Filters and noise make up to this many copies of a chunk of logits.
_DISTRIBUTION_BYTES = 2**29  # The server may hold this much under the paper's protocols.
_CPU_PIECE, _GPU_PIECE = 512, 1024  # This many rows keep a device's arithmetic busy.
# Each thread maps this much for stacks and allocator arenas, in torch's pool and numba's.
_THREAD_ADDRESSES = 2**27


@dataclass(frozen=True)
class Footprint:
    """Says how much memory a rank's model takes, and on which device."""

    revision: str
    arithmetic: str
    weight_bytes: int
    gpu: str | None  # This is the GPU's unique id, or None on a CPU.
    gpu_free_bytes: int
    mapped_bytes: int = 0  # The files take this much address space while they are read.
    staged_bytes: int = 0  # Loading takes this much of the host's memory, and then frees it.
    # The fields below are known only once the model is loaded.
    token_bytes: int = 0  # One token takes this much of the cache.
    state_bytes: int = 0  # One state of all the recurrent layers takes this much.
    notes: tuple[str, ...] = ()


class LogitLimits(NamedTuple):
    """Limits the bytes of logits that one model has in memory."""

    held: int  # A worker may keep this much for second asks.
    one_pass: int  # One forward pass may return this much.
    chunk: int  # A protocol works on this much at once.


def logit_limits(is_gpu: bool) -> LogitLimits:
    held = 2**30 if is_gpu else 2**28
    return LogitLimits(held, held // 2, held // 8)


@dataclass(frozen=True)
class Resources:
    turns: list[list[int]]  # These groups of worker ranks, counted from 0, share cores.
    threads: list[int]
    blocks: int
    batch_size: int
    states: int  # A recurrent model may keep this many states.
    spare_threads: int  # Rank 0 may use this many while the workers are at work.
    prompt_piece: int  # Beside running sequences, a prompt is read this many tokens at a time.


def _turns(machines: list[Machine], footprints: list[Footprint | None]) -> list[list[int]]:
    """Two busy ranks on the same cores stall each other's threads, so they run in turn."""
    groups: list[list[int]] = []
    for rank in range(1, len(machines)):

        def contends(other: int, rank: int = rank) -> bool:
            on_gpu = any(f and f.gpu for f in (footprints[rank], footprints[other]))
            first, second = machines[rank], machines[other]
            return not on_gpu and first.host == second.host and bool(first.cpus & second.cpus)

        touching = [group for group in groups if any(map(contends, group))]
        groups = [group for group in groups if group not in touching]
        groups.append(sorted([rank, *(other for group in touching for other in group)]))
    return [[rank - 1 for rank in group] for group in groups]


def _threads(machine: Machine, machines: list[Machine]) -> int:
    sharers = [m for m in machines if m.host == machine.host and m.cpus & machine.cpus]
    granted = sum(sharer.cores_granted or machine.cores for sharer in sharers)
    return machine.threads_wanted or min(machine.cores, granted)


def _spare_threads(
    machines: list[Machine],
    footprints: list[Footprint | None],
    turns: list[list[int]],
    threads: list[int],
) -> int:
    def taken(rank: int) -> int:
        server, other, model = machines[0], machines[rank], footprints[rank]
        shares = server.host == other.host and server.cpus & other.cpus
        return 0 if not shares else 1 if model and model.gpu else threads[rank]

    busy = sum(max(taken(worker + 1) for worker in group) for group in turns)
    return max(min(threads[0], machines[0].cores - busy), 1) if busy else threads[0]


def _free_bytes(machines: list[Machine]) -> int:
    used = sum(machine.used_bytes for machine in machines)
    limits = [machine.limit_bytes - used for machine in machines if machine.limit_bytes]
    return min(limits + [machine.free_bytes for machine in machines])


def _logit_bytes(footprint: Footprint, round_bytes: int) -> int:
    limits = logit_limits(bool(footprint.gpu))
    copies = _CHUNK_COPIES * min(round_bytes, limits.chunk)
    return min(round_bytes, limits.held + limits.one_pass) + copies


class _Room(NamedTuple):
    """A room is memory that the caches of some models share."""

    size: int
    token_bytes: int
    state_bytes: int


def _room(free: int, needed: int, models: list[Footprint], what: str, remedy: str) -> _Room:
    state_bytes = sum(model.state_bytes for model in models)
    if (least := needed + _LEAST_STATES * state_bytes) > free:
        raise InputError(
            f"{what} {least / 1e9:.1f} GB, and {max(free, 0) / 1e9:.1f} GB is free. {remedy}, "
            "or choose smaller models."
        )
    token_bytes = sum(model.token_bytes for model in models)
    return _Room(int((free - needed) * _CACHE_SHARE), token_bytes, state_bytes)


def _rooms(
    machines: list[Machine],
    footprints: list[Footprint | None],
    working: list[int],
    threads: list[int],
) -> Iterator[_Room]:
    needs = Counter[tuple[str, str | None]]()
    pools: dict[tuple[str, str | None], list[Footprint]] = defaultdict(list)
    for rank, (machine, model) in enumerate(zip(machines, footprints, strict=True)):
        if not model:
            continue
        needed = model.weight_bytes + working[rank]
        needs[machine.host, model.gpu] += needed
        needs[machine.host, None] += model.staged_bytes
        pools[machine.host, model.gpu].append(model)
        if machine.free_addresses is not None and not model.gpu:
            needed += model.mapped_bytes + threads[rank] * _THREAD_ADDRESSES
            what = f"Under its ulimit, rank {rank} on {machine.host} needs addresses for"
            yield _room(machine.free_addresses, needed, [model], what, "Raise ulimit -v or -d")
    for (host, gpu), needed in needs.items():
        models = pools[host, gpu]
        free = _free_bytes([machine for machine in machines if machine.host == host])
        free = min(model.gpu_free_bytes for model in models) if gpu else free
        what = f"The models on {'a GPU of ' if gpu else ''}{host} need"
        remedy = "Use --device cpu" if gpu else "Ask for more memory"
        yield _room(free, needed, models, what, f"{remedy}, spread the ranks over more hosts")


def _most_states(room: _Room) -> int:
    """Counts the recurrent states that fit. Any keys and values get at least half the room."""
    return room.size // (2 if room.token_bytes else 1) // room.state_bytes


def _side_by_side(
    group: list[int], footprints: list[Footprint | None], threads: list[int]
) -> list[list[int]]:
    """Lets workers of similar size run at once on shares of their cores, and updates `threads`.

    When symbols are bytes, much of a worker's time goes to Python, which uses only one core.
    """
    sizes = {worker: model.weight_bytes for worker in group if (model := footprints[worker + 1])}
    if max(sizes.values()) > _LARGEST_SHARE * (total := sum(sizes.values())):
        return [group]
    for worker, size in sizes.items():
        threads[worker + 1] = max(round(threads[worker + 1] * size / total), 1)
    return [[worker] for worker in group]


def _batch_size(settings: Settings, threads: list[int], has_gpu: bool, are_toys: bool) -> int:
    if settings.batch_size != "auto":
        return settings.batch_size
    if are_toys:  # With toy models a round's cost is nearly fixed, so large batches pay.
        return 256
    # This many rows make matrix products compute-bound, so more would only take memory.
    return 128 if has_gpu else min(max(4 * max(threads), 32), 128)


def share_out(
    settings: Settings,
    machines: list[Machine],
    footprints: list[Footprint | None],
    context: int,
    vocabulary_size: int = 0,
    is_python_heavy: bool = False,
    offers: Collection[Offer] = (),
) -> Resources:
    """`offers` are those of the job's sites, which size themselves."""
    threads = [settings.threads or _threads(machine, machines) for machine in machines]
    turns = _turns(machines, footprints)
    are_toys = all(not f or f.weight_bytes < _TOY_BYTES for f in footprints)
    if are_toys and not settings.threads:
        # A toy model's pass is mostly Python on one core, so the workers need not take turns.
        threads = [max(count // max(map(len, turns), default=1), 1) for count in threads]
        turns = [[worker] for group in turns for worker in group]
    elif is_python_heavy and not settings.threads:
        turns = [part for group in turns for part in _side_by_side(group, footprints, threads)]
    batch_size = _batch_size(settings, threads, any(f and f.gpu for f in footprints), are_toys)
    if offers and not turns and settings.batch_size == "auto":
        batch_size = max(offer.batch_size for offer in offers)
    batch_size = min([batch_size, *(offer.batch_size for offer in offers)])
    # One sequence's float32 logits take this much in a round.
    sequence_bytes = (settings.longest_draft + 1) * 4 * vocabulary_size
    if settings.is_scoring:
        sequence_bytes = context * 4 * vocabulary_size
    server_bytes = 0
    if not settings.is_exact:
        # The server holds the draft's distributions, and the workers' too if they may be whole.
        held = sequence_bytes * (
            1 + len(settings.workers) * (settings.protocol not in LOSSY_PROTOCOLS)
        )
        batch_size = min(batch_size, max(_DISTRIBUTION_BYTES // max(held, 1), 1))
        server_bytes = batch_size * held
    working = [
        _WORKING_BYTES + _logit_bytes(f, batch_size * sequence_bytes) if f else 0
        for f in footprints
    ]
    working[0] += server_bytes
    rooms = list(_rooms(machines, footprints, working, threads))
    states = held_states = 0
    if recurrent := [room for room in rooms if room.state_bytes]:
        most_states = min(map(_most_states, recurrent))
        batch_size = min(batch_size, max(most_states // _LEAST_STATES, 1))
        held_states = min(most_states, batch_size * (settings.longest_draft + _LEAST_STATES))
        states = max(held_states - _FORCED_STATES * batch_size, 1)
    states = states or max((offer.states for offer in offers), default=0)
    paged = [room for room in rooms if room.token_bytes]
    sizes = ((room.size - held_states * room.state_bytes) // room.token_bytes for room in paged)
    affordable = min(sizes, default=2**40)
    if (settings.cache_tokens or 0) > affordable / _CACHE_SHARE:
        raise InputError(
            f"--cache-tokens {settings.cache_tokens} does not fit in memory. "
            f"Use {affordable} or less."
        )
    blocks = min(
        blocks_for(settings.cache_tokens or affordable),
        (batch_size + 1) * blocks_for(context),
        *(offer.blocks for offer in offers),
    )
    spare = _spare_threads(machines, footprints, turns, threads)
    on_gpus = all(f and f.gpu for f in footprints[1:]) and all(offer.is_gpu for offer in offers)
    piece = _GPU_PIECE if on_gpus else _CPU_PIECE
    return Resources(turns, threads, max(blocks, 1), batch_size, states, spare, piece)
