"""A worker builds its own prompts: it finds a passage, and puts it before the question.

The passage and the prompt's tokens stay in this process. No error from here quotes them.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from msgspec import json

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens, common_length
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.transport.messages import Found, Search, SearchPrompt

if TYPE_CHECKING:
    from specfed_mpi.documents.corpus import Corpus, Passage

_FIELD = re.compile(r"\{(passage|source|question)\}")


class MarkedPrompt(NamedTuple):
    """A prompt's tokens, with the range of those that spell its question."""

    tokens: Tokens
    question: range


class BuiltPrompt(NamedTuple):
    tokens: Tokens  # The model generates after these.
    with_passage: MarkedPrompt
    without_passage: MarkedPrompt


def _with_passage(conversation: Conversation, template: str, passage: Passage) -> Conversation:
    """Fills the template in one step, so that braces in a passage or a question stay text."""
    messages, turn = list(conversation.messages), conversation.question_turn
    values = {"passage": passage.text, "source": passage.name, "question": conversation.question}
    content = _FIELD.sub(lambda match: values[match[1]], template)
    messages[turn] = messages[turn] | {"content": content}
    return replace(conversation, messages=messages)


def _marked(encoder: PromptEncoder, conversation: Conversation, question: str) -> MarkedPrompt:
    tokens, span = encoder.span_of(conversation, question)
    return MarkedPrompt(tuple(tokens), span)


def _started(encoder: PromptEncoder, prompt: MarkedPrompt) -> MarkedPrompt:
    """A question's first token has a probability only if some token precedes it."""
    if prompt.question.start:
        return prompt
    return MarkedPrompt((*encoder.start(), *prompt.tokens), range(1, prompt.question.stop + 1))


def _spliced(prepared: Tokens, bare: MarkedPrompt, full: MarkedPrompt) -> Tokens:
    """Gives `full` the ending that the server gave `bare`, such as a healed last token."""
    if prepared == bare.tokens:
        return full.tokens
    shared_end = common_length(bare.tokens[::-1], full.tokens[::-1])
    if (changed := len(bare.tokens) - common_length(bare.tokens, prepared)) > shared_end:
        raise InputError("The prompt ends in white space that the passage's template changes.")
    return full.tokens[: len(full.tokens) - changed] + prepared[len(bare.tokens) - changed :]


class Retriever:
    """Serves one worker. Without a corpus it only finds the question's place in each prompt."""

    def __init__(self, card: Card, corpus: Corpus | None = None, template: str = "") -> None:
        self._card, self._corpus, self._template = card, corpus, template
        self._encoder: tuple[tuple[object, ...], PromptEncoder] | None = None
        self.prompts: dict[int, BuiltPrompt] = {}  # These are keyed by request id.

    def _encoder_for(self, prompt: SearchPrompt) -> PromptEncoder:
        if not self._encoder or self._encoder[0] != prompt[1:]:
            self._encoder = prompt[1:], PromptEncoder(self._card, *prompt[1:])
        return self._encoder[1]

    def _find(self, conversation: Conversation) -> Passage | None:
        return self._corpus.search(conversation.question) if self._corpus else None

    def search(self, search: Search) -> Found:
        prompt = json.decode(search.prompt, type=SearchPrompt)
        conversation, encoder = prompt.conversation, self._encoder_for(prompt)
        if not (self._corpus or search.is_weighed):  # The conversation need have no question.
            whole = MarkedPrompt(search.tokens, range(len(search.tokens), len(search.tokens)))
            self.prompts[search.request_id] = BuiltPrompt(search.tokens, whole, whole)
            return Found(len(search.tokens))
        passage = self._find(conversation)
        try:
            full = bare = _marked(encoder, conversation, conversation.question)
            if passage:
                filled = _with_passage(conversation, self._template, passage)
                full = _marked(encoder, filled, conversation.question)
            tokens = _spliced(search.tokens, bare, full)
            built = BuiltPrompt(tokens, _started(encoder, full), _started(encoder, bare))
        except InputError as error:
            return Found(0, passage and passage.name, str(error))
        self.prompts[search.request_id] = built
        return Found(len(built.tokens), passage and passage.name)
