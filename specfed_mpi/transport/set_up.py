"""What the server tells each worker rank before the first round. All of it is plain data."""

from typing import NamedTuple

from msgspec import Struct


class ReaderConfig(Struct):
    """How a rank is to read its loaded model: as tokens, or as bytes."""

    blocks: int  # The cache has this many blocks for all the workers on the rank.
    states: int  # A recurrent model may keep this many states.
    prompt_piece: int  # A long prompt is read this many tokens at a time.
    # On tokens, the ensemble's ids are those below `id_limit`, except `skipped_ids`.
    id_limit: int = 0
    skipped_ids: list[int] = []
    absent_columns: list[int] = []  # This model gives probability 0 to these of the ensemble's ids.
    alphabet: frozenset[int] | None = None  # On bytes, every worker can read these.
    end_tokens: list[int] = []  # On tokens, a grammar allows these once its text is complete.


class RaceConfig(Struct, tag=True):
    """The settings of the `exact` protocol."""

    reach: float
    cap: int
    uses_triton: bool


class UplinkConfig(Struct, tag=True):
    """The settings of the paper's protocols."""

    protocol: str
    source: str | None  # This is the code of a user's own scheme.
    ks: list[int]  # Each worker has its K.
    dtype: str


class Assignment(Struct):
    """A rank's part in the rounds."""

    workers: list[int]  # The rank hosts these.
    sharers: dict[int, list[int]]  # These ranks, with their workers, take turns on the same cores.
    reader: ReaderConfig
    protocol: RaceConfig | UplinkConfig


class DocumentsConfig(NamedTuple):
    """Where one worker's documents are, on its own host, and how it is to use them."""

    path: str
    template: str
    embedding_model: str | None
    encoding: str


class DocumentsSummary(NamedTuple):
    version: str  # This tells whether the documents have changed, and nothing of their content.
    files: int
    passages: int


class IndexingState(NamedTuple):
    progress: list[str]  # These lines are for the user.
    summaries: list[DocumentsSummary | None] | None  # Once it is done, each worker has an entry.
