"""A site builds each prompt with its private chat template, and logs it with its passage."""

import hashlib
from typing import TYPE_CHECKING

from msgspec import DecodeError, json

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import InputError, Malformed
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.site.hosting import HostedModel, think_block
from specfed_mpi.site.logbook import Logbook
from specfed_mpi.transport.messages import Found, Search, SearchPrompt
from specfed_mpi.transport.sites.frames import quoted, require
from specfed_mpi.worker.retrieving import Retriever

if TYPE_CHECKING:
    from specfed_mpi.documents.corpus import Passage

HIDDEN_SOURCE = "(hidden)"
_MOST_PROMPT_BYTES = 8 * 10**6


def _checked(data: bytes) -> SearchPrompt:
    require(len(data) <= _MOST_PROMPT_BYTES, "a conversation of over 8 MB")
    try:
        prompt = json.decode(data, type=SearchPrompt)
        # One of transformers' own arguments would replace the template, and so run the sender's.
        if arguments := prompt.conversation.arguments:
            settings_from({"chat_template_kwargs": arguments})
    except (DecodeError, ValueError, RecursionError) as error:
        raise Malformed(f"a conversation that cannot be used ({quoted(error)})") from None
    messages = prompt.conversation.messages
    texts = (message.get(key) for message in messages for key in ("role", "content"))
    require(messages and all(isinstance(text, str) for text in texts), "a message with no text")
    return prompt


def digest_of(prompt: Search | Tokens) -> str:
    """Identifies a prompt in the log. The date that a chat template sees is left out."""
    content = _checked(prompt.prompt).conversation if isinstance(prompt, Search) else prompt
    return hashlib.sha256(json.encode(content)).hexdigest()[:32]


class SiteRetriever(Retriever):
    def __init__(self, hosted: HostedModel, logbook: Logbook) -> None:
        super().__init__(hosted.card, hosted.corpus, hosted.passage_template)
        self._hosted, self._logbook = hosted, logbook
        self._decoder = Decoder(hosted.card.tokenizer)
        self._stand_in: tuple[tuple[object, ...], PromptEncoder] | None = None

    def _prepared(self, prompt: SearchPrompt, tokens: Tokens) -> Tokens:
        """Repeats with the real template what the coordinator did with the stand-in.

        No other tokens are accepted, so the model reads the prompt that the log shows.
        """
        if not self._stand_in or self._stand_in[0] != prompt[1:]:
            self._stand_in = prompt[1:], PromptEncoder(self._hosted.stand_in, *prompt[1:])
        stand_in, real = self._stand_in[1], self._encoder_for(prompt)
        conversation, decode = prompt.conversation, self._decoder
        assumed, actual = (think_block(one, conversation).split() for one in (stand_in, real))
        # An unexpected empty block does no harm, since the reply may then skip its reasoning.
        if actual != assumed and (assumed or actual == ["<think>"]):
            raise InputError(
                "Its template turns reasoning on or off in a way that the coordinator cannot "
                "foresee. Use the argument enable_thinking alone."
            )
        if list(tokens) == stand_in.encode(conversation):
            return tuple(real.encode(conversation))
        if (healed := stand_in.heal(conversation, decode)) and list(tokens) == healed[0]:
            if (twin := real.heal(conversation, decode)) and twin[1] == healed[1]:
                return tuple(twin[0])
            raise InputError("Its template changes the white space at the end. Add --heal off.")
        shorter, _ = stand_in.without_end_space(conversation)
        if list(tokens) == stand_in.encode(shorter):
            return tuple(real.encode(shorter))
        raise InputError("The prompt's tokens are not those of its text.")

    def _find(self, conversation: Conversation) -> Passage | None:
        self._passage = super()._find(conversation)
        return self._passage

    def search(self, search: Search) -> Found:
        prompt, self._passage = _checked(search.prompt), None
        is_new = self._logbook.count_prompt(digest := digest_of(search))
        try:
            found = super().search(search._replace(tokens=self._prepared(prompt, search.tokens)))
        except InputError as error:
            found = Found(0, None, str(error))
        conversation, passage = prompt.conversation, self._passage
        details = {
            "messages": is_new and conversation.messages,
            "tools": is_new and conversation.tools,
            "arguments": is_new and conversation.arguments,
            "source": passage and passage.name,
            "passage": passage and passage.text,
            "error": found.error,
        }
        given = {name: value for name, value in details.items() if value}
        self._logbook.write("prompt", digest=digest, **given)
        is_hidden = self._hosted.hides_sources and found.source is not None
        return found._replace(source=HIDDEN_SOURCE) if is_hidden else found
