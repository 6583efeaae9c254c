"""The usual way to mix tokenizers: average over the union of the vocabularies, by spelling."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

END = object()


def load_tokenizer(name, **options):
    """tokenizer.json splits the text. Only the family's class names gpt2's special tokens."""
    named = AutoTokenizer.from_pretrained(name).special_tokens_map
    return PreTrainedTokenizerFast.from_pretrained(name, **named, **options)


class Member:
    def __init__(self, name, dtype):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        self.tokenizer = load_tokenizer(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.ids = self.tokenizer.get_vocab()  # these are all byte-level, so spellings compare
        self.ids[END] = self.ids.pop(self.tokenizer.eos_token)

    def start(self, prompts):
        self.cache, self.mask = None, torch.zeros(len(prompts), 0, dtype=torch.long)
        return self.read(self.tokenizer(prompts)["input_ids"])

    def tokens_of(self, piece):
        if piece in self.ids:
            return [self.ids[piece]]
        parts = self.tokenizer.backend_tokenizer.model.tokenize(piece)
        return [part.id for part in parts] or self.tokenizer.encode(piece)

    def read(self, rows):
        new = self.tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        self.mask = torch.cat([self.mask, new["attention_mask"]], 1)
        output = self.model(
            input_ids=new["input_ids"],
            attention_mask=None if self.mask.all() else self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -new["input_ids"].shape[1] :],
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache = output.cache
        return output.logits[:, -1, : len(self.ids)].float().softmax(-1)

    def keep(self, rows):
        self.cache.batch_select_indices(rows)
        self.mask = self.mask[rows]


class UnionEnsemble:
    def __init__(self, names, dtype):
        self.members = [Member(name, dtype) for name in names]
        self.pieces = list(dict.fromkeys(piece for own in self.members for piece in own.ids))
        places = {piece: place for place, piece in enumerate(self.pieces)}
        self.places = [
            torch.tensor([places[piece] for piece in sorted(own.ids, key=own.ids.get)])
            for own in self.members
        ]

    def _batch(self, prompts, limit):
        """The bytes that it wrote."""
        written, each = 0, [member.start(prompts) for member in self.members]
        for step in range(limit):
            p = torch.zeros(len(each[0]), len(self.pieces))
            for places, own in zip(self.places, each, strict=True):
                p.index_add_(1, places, own)
            totals = p.cumsum(-1)
            columns = torch.searchsorted(totals, torch.rand(len(p), 1) * totals[:, -1:])
            chosen = [self.pieces[column] for column in columns[:, 0].tolist()]
            rows = [row for row, piece in enumerate(chosen) if piece is not END]
            written += sum(len(chosen[row]) for row in rows)
            if not rows or step == limit - 1:
                break
            for member in self.members if len(rows) < len(chosen) else ():
                member.keep(torch.tensor(rows))
            each = [m.read([m.tokens_of(chosen[row]) for row in rows]) for m in self.members]
        return written

    @torch.inference_mode()
    def bytes_per_second(self, prompts, limit, batch_size):
        self._batch(["a"], 1)  # untimed, to page the weights in
        began, prompts = time.perf_counter(), sorted(prompts, key=len)
        batches = (prompts[n : n + batch_size] for n in range(0, len(prompts), batch_size))
        return sum(self._batch(batch, limit) for batch in batches) / (time.perf_counter() - began)
