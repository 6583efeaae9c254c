"""Defines the prompt that a row of input becomes once it has been read."""

from dataclasses import dataclass, field
from typing import Any

from specfed_mpi.prompts.conversations import Conversation, Messages
from specfed_mpi.settings import Settings, for_worker

Content = str | Messages
_ALWAYS_STORED = ("index", "content", "reference", "id", "is_empty")


@dataclass
class Prompt:
    index: int
    content: Content  # The template is applied. If templates differ, it is the first worker's.
    reference: Any = None
    id: Any = None
    is_empty: bool = False
    is_raw: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # The row sets these for itself.
    request: dict[str, Any] | None = None  # An answer in OpenAI's batch format needs this.
    contents: list[Content] | None = None  # Each worker has an entry if their templates differ.
    choices: list[str] | None = None
    # These replace the content. There is one list for all workers, or one for each.
    token_ids: list[list[int]] | None = None
    reference_token_ids: list[int] | None = None

    def stored(self) -> dict[str, Any]:
        """Returns the fields that a run's digest covers."""
        return {
            name: value for name, value in vars(self).items() if value or name in _ALWAYS_STORED
        }

    @property
    def references(self) -> list[str]:
        return [self.reference] if isinstance(self.reference, str) else self.reference or []

    def count_samples(self, settings: Settings) -> int:
        """Scoring gives a row for each reference."""
        if settings.is_scoring:
            return max(len(self.references), 1) if settings.score else 1
        return int(self.settings.get("samples", settings.samples))

    def conversation(self, settings: Settings, worker: int = 0) -> Conversation:
        content = self.contents[worker] if self.contents else self.content
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        system = for_worker(settings.system, worker)
        shows_tools = self.settings.get("tool_choice", settings.tool_choice) != "none"
        return Conversation(
            [{"role": "system", "content": system}, *turns] if system else turns,
            (shows_tools and self.settings.get("tools", settings.tools)) or None,
            settings.chat_template_kwargs | self.settings.get("chat_template_kwargs", {}),
            self.is_raw,
        )
