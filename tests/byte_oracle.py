"""The byte unit by its definition: plain transformers, no cache, nothing from specfed_mpi."""

import codecs
from functools import cache

import numpy as np
import oracle
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

END = 255


@cache
def spellings(name):
    tokenizer, letters = oracle.load(name)[1], {v: k for k, v in bytes_to_unicode().items()}
    is_sentencepiece, found = "<0x41>" in tokenizer.get_vocab(), {}
    for piece, token in tokenizer.get_vocab().items():
        if is_sentencepiece:
            is_byte = piece.startswith("<0x")
            found[token] = (
                bytes([int(piece[3:5], 16)]) if is_byte else piece.replace("▁", " ").encode()
            )
        elif token in tokenizer.added_tokens_decoder:
            found[token] = piece.encode()
        else:
            found[token] = bytes(letters[letter] for letter in piece)
    return found


def own_tokens(name, text):
    """After a mark that no token joins, so that SentencePiece puts no space before the text."""
    tokens = oracle.load(name)[1].encode("\x01" + text, add_special_tokens=False)
    return tokens[[spellings(name)[token] for token in tokens].index(b"\x01") + 1 :]


def is_valid(text, symbol):
    whole = text if symbol == END else text + bytes([symbol])
    try:
        codecs.getincrementaldecoder("utf-8")().decode(whole, final=symbol == END)
    except UnicodeDecodeError:
        return False
    return whole[-2:] < b"\xed\xa0" or whole[-2:-1] != b"\xed"  # Python lets half a surrogate wait


class Reader:
    """One model after one prompt. Each cut is [offset, context, weight, largest offer]."""

    def __init__(self, name, prompt, given=b"", ends=None, penalties=None):
        self.name, self.prompt = name, oracle.prompt_tokens(name, prompt)
        self.ends, self.penalties = ends or [oracle.load(name)[1].eos_token_id], penalties or {}
        self.text, self.awake, self.asleep, self.rows = b"", [], [[0, [], 1.0, 1.0]], {}
        self.wake()
        for byte in given:
            self.read(byte)

    def tokens_after(self, context):
        if tuple(context) not in self.rows:
            row = oracle.logits(self.name, self.prompt + context)[-1]
            row = oracle.penalised(row, self.prompt, context, **self.penalties)
            tokens = sorted(spellings(self.name))
            shares = row[tokens].double().softmax(-1).clamp(min=1e-30).tolist()
            self.rows[tuple(context)] = [
                (token, bytes([END]) if token in self.ends else text, share)
                for token, share in zip(tokens, shares, strict=True)
                if END not in (text := spellings(self.name)[token])
            ]
        return self.rows[tuple(context)]

    def masses(self, cuts=None, text=None):
        masses, text = np.zeros(256), self.text if text is None else text
        for offset, context, weight, _ in self.awake if cuts is None else cuts:
            since = text[offset:]
            for _, spelling, share in self.tokens_after(context):
                if len(spelling) > len(since) and spelling.startswith(since):
                    masses[spelling[len(since)]] += weight * share
        return masses * [is_valid(text, symbol) for symbol in range(256)]

    def offer(self, cut, end):
        offset, context, weight, _ = cut
        for token, spelling, share in self.tokens_after(context):
            if spelling == self.text[offset:end]:
                known = [other for other in self.asleep if other[0] == end]
                if not is_valid(self.text[:end], END):
                    known = [other for other in known if other[1][-1] == token]
                if not known:
                    self.asleep += (known := [[end, [], 0.0, -1.0]])
                known[0][2] += weight * share
                if weight * share > known[0][3]:
                    known[0][1], known[0][3] = [*context, token], weight * share

    def corrected(self, context):
        recent, spelled = (self.prompt + context)[-12:], spellings(self.name)
        data = b"".join(spelled[token] for token in recent)
        usual = own_tokens(self.name, text := data.decode(errors="ignore"))
        if (first := data.find(text.encode())) < 0:
            return context
        usual_starts = list(first + np.cumsum([0, *(len(spelled[token]) for token in usual)])[:-1])
        starts = np.cumsum([0, *(len(spelled[token]) for token in recent)])
        free = range(len(recent) - min(len(context), 8), len(recent))
        if len(shared := [n for n in free if starts[n] in usual_starts]) < 2:
            return context
        middle = usual[
            usual_starts.index(starts[shared[0]]) : usual_starts.index(starts[shared[-1]])
        ]
        if set(middle) & set(self.ends):
            return context
        return context[: shared[0] - len(recent)] + middle + recent[shared[-1] :]

    def total(self):
        return self.masses().sum()

    def wake(self):
        now = len(self.text)
        while True:
            total = self.total()
            due = [cut for cut in self.asleep if cut[2] > (0.01 if cut[0] == now else 1) * total]
            if not due:
                return
            cut = max(due, key=lambda cut: cut[2])
            self.asleep = [
                other for other in self.asleep if other[0] >= cut[0] and other is not cut
            ]
            self.awake.append([cut[0], self.corrected(cut[1]), *cut[2:]])
            for end in range(cut[0] + 1, now + 1):
                self.offer(self.awake[-1], end)

    def read(self, byte):
        """Returns the distribution before it, with the sleepers that it woke."""
        before, self.text = self.text, self.text + bytes([byte])
        for cut in self.awake:
            self.offer(cut, len(self.text))
        self.wake()
        masses = self.masses([cut for cut in self.awake if cut[0] <= len(before)], before)
        self.awake = [cut for cut in self.awake if self.masses([cut]).any()]
        return masses / masses.sum()

    def distribution(self):
        return self.masses() / self.masses().sum()


def combined(each, weights, is_product, temperature=1.0, **filters):
    """Logarithms. each: [workers, 256]"""
    weights = np.array(weights) / sum(weights)
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(each)
        kept = [
            oracle.support(torch.tensor(row), temperature or 1, **filters).numpy() for row in logs
        ]
        if is_product:
            total = np.where(kept[0], weights @ logs, -np.inf)
            return total - np.logaddexp.reduce(total)
        each = np.array(each) * (kept if temperature else 1)
        return np.log(weights @ (each / each.sum(1, keepdims=True)))


def within_limit(name, text, limit):
    while len(tokens := own_tokens(name, text)) > limit:
        text = b"".join(spellings(name)[token] for token in tokens[:limit]).decode(errors="ignore")
    return text


def generate(
    readers, index, sample=0, *, limit, weights=None, seed=0, is_product=False, **sampling
):
    """The text, and why it ended. The first reader's tokens count against the limit."""
    data, temperature = b"", sampling.get("temperature", 1.0)
    while True:
        each = [reader.distribution() for reader in readers]
        if is_product:
            each = [p + 1e-8 * np.array([is_valid(data, n) for n in range(256)]) for p in each]
        logs = combined(each, weights or [1] * len(readers), is_product, **sampling)
        noise = oracle.noise(seed, index, sample, len(data), range(256))
        if (symbol := int(np.argmax(logs - temperature * np.log(noise)))) == END:
            if len(own_tokens(readers[0].name, data.decode())) < limit:  # the end token fits too
                return data.decode(), "stop"
            return within_limit(readers[0].name, data.decode(), limit), "length"
        data += bytes([symbol])
        spelled = spellings(readers[0].name)
        tokens = own_tokens(readers[0].name, data.decode()) if is_valid(data, END) else []
        if len(tokens) > limit:
            starts = [b"".join(spelled[token] for token in tokens[:n]) for n in range(limit + 1)]
            *rests, _ = (data[len(start.decode(errors="ignore").encode()) :] for start in starts)
            if not any(
                t != rest and t.startswith(rest) for rest in rests for t in spelled.values()
            ):
                return within_limit(readers[0].name, data.decode(), limit), "length"
        for reader in readers:
            reader.read(symbol)
