"""Makes a `Card` from a site's public card. A stand-in takes the place of the site's template.

The coordinator prepares a prompt with the stand-in, and the site then does so with the real one.
"""

import json
from functools import cache
from typing import Any

from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from specfed_mpi.errors import Malformed
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.tokenizer import tokenizer_from_json, tokenizer_to_json
from specfed_mpi.replies.formats import signs_in
from specfed_mpi.transport.sites.frames import (
    MOST_IDS,
    PublicCard,
    TemplateOutline,
    quoted,
    require,
)

# It shows every part of a conversation, since the coordinator refuses a template that does not.
_STAND_IN = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{% for key, value in message.items() if key not in ('role', 'content') %}"
    "{{ value | tojson }}{% endfor %}"
    "[{{ message.role }}]{% if message.role == 'assistant' %}{{ SPACE }}{% endif %}"
    "{{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ THINK[0 if enable_thinking is undefined else 1 if enable_thinking else 2] }}{% endif %}"
)


def _stand_in(outline: TemplateOutline) -> str:
    space, think = json.dumps(outline.reply_space), json.dumps(outline.think_blocks)
    # Only the known signs are kept, so that none of the site's text can end the comment.
    comment = f"{{# {signs_in(outline.signs)} #}}"
    return comment + _STAND_IN.replace("SPACE", space).replace("THINK", think)


@cache
def _default_settings() -> dict[str, Any]:
    return tokenizer_to_json(TokenizersBackend(tokenizer_object=Tokenizer(models.BPE())))


def card_from(public: PublicCard, name: str) -> Card:
    settings = _default_settings() | {
        "backend": public.tokenizer,
        "named_tokens": {f"{role}_token": text for role, text in public.named_tokens},
        "split_special_tokens": public.splits_special_tokens,
        "chat_template": public.template and _stand_in(public.template),
    }
    try:
        tokenizer = tokenizer_from_json(settings)
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.decode(tokenizer.encode("A test."))
    except BaseException as error:  # The library's panics are not Exceptions.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise Malformed(f"a tokenizer that cannot be read ({quoted(error)})") from None
    ids = tokenizer.get_vocab().values()
    require(ids and min(ids) < public.head_size and max(ids) < MOST_IDS, "token ids out of range")
    return Card(name, tokenizer, public.end_tokens, public.context, public.head_size, {}, (), True)
