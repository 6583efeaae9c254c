"""Tiny models with three different tokenizers, trained a little on one small language."""

import io
import random

import sentencepiece
import tiny
import torch
from transformers import AutoTokenizer

WORDS = ["the", "then", "theory", "fox", "sea", "seal", "shells", "größe", "😀", "a\n\n ", "17"]
SPACED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(count)]


def sentencepiece_tokenizer(folder):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace("😀", "") for text in sentences(50)),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return AutoTokenizer.from_pretrained(folder, chat_template=SPACED_TEMPLATE, add_bos_token=True)


def trained(folder, tokenizer, family, steps):
    """On raw texts, and on replies that follow a question in its own template."""
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny.build(family, initializer_range=0.05, **ends)
    optimiser, texts = torch.optim.Adam(model.parameters(), 0.01), iter(sentences(16 * steps, 1))
    question = [{"role": "user", "content": "the fox"}]
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    starts = [[tokenizer.bos_token_id]] * 12 + [asked] * 4
    for _ in range(steps):
        rows = [
            start + tokenizer.encode(next(texts))[1:] + [ends["eos_token_id"]] for start in starts
        ]
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return tiny.save(folder, model, tokenizer)


def build(folder):
    """Byte-level BPE with whole words, SentencePiece, and BPE with the merges of another text."""
    return [
        trained(folder / "words", tiny.byte_tokenizer(text=" ".join(sentences(50))), "llama", 120),
        trained(folder / "pieces", sentencepiece_tokenizer(folder / "trained"), "qwen3", 40),
        trained(folder / "letters", tiny.byte_tokenizer(tiny.OTHER_TEMPLATE), "gpt_neox", 40),
    ]
