"""Reports how far a long job has come, at most once every few seconds."""

import time
from collections.abc import Callable, Collection, Iterator

SECONDS_BETWEEN_LINES = 3.0


class ProgressLines:
    def __init__(self, on_progress: Callable[[str], None]) -> None:
        self._on_progress = on_progress
        self._last_line_at = time.monotonic()

    def report(self, template: str, *counts: int) -> None:
        """Formats the line only when one is due, so a tight loop may call this."""
        if (now := time.monotonic()) - self._last_line_at >= SECONDS_BETWEEN_LINES:
            self._last_line_at = now
            self._on_progress(template.format(*(f"{count:,}" for count in counts)))

    def over[Item](self, items: Collection[Item], template: str) -> Iterator[Item]:
        """Yields the items. The template takes the number done and the total."""
        for done, item in enumerate(items):
            self.report(template, done, len(items))
            yield item
