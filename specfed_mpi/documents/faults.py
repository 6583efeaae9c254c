"""Collects the files that cannot be used, so that one error names them all."""

from collections import defaultdict

from specfed_mpi.errors import InputError, printable


class Unusable(Exception):
    """A file cannot be used. `advice` and `place` never quote the file."""

    def __init__(self, advice: str, place: str = "") -> None:
        super().__init__(advice)
        self.advice, self.place = advice, place

    @classmethod
    def from_system(cls, error: OSError) -> Unusable:
        return cls(f"Cannot be opened ({error.strerror}). Check its permissions, or its link.")


class Faults:
    def __init__(self, corpus_path: str) -> None:
        self._corpus_path = corpus_path
        self._names_by_advice: dict[str, list[str]] = defaultdict(list)

    def add(self, name: str, fault: Unusable) -> None:
        self._names_by_advice[fault.advice].append(
            f"{name}, {fault.place}" if fault.place else name
        )

    def raise_if_any(self) -> None:
        if not (count := sum(map(len, self._names_by_advice.values()))):
            return
        lines = [
            f"{count:,} {'file' if count == 1 else 'files'} of the documents {self._corpus_path} "
            "cannot be used. Mend each file as described, or move it out of the documents."
        ]
        for advice, names in self._names_by_advice.items():
            lines += [f"  {advice}", *(f"    {name}" for name in names)]
        raise InputError(printable("\n".join(lines)))


def first_few(names: list[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
