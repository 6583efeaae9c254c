"""Constrained output: python benchmarks/constraints.py DATA [schemas] [one] [batch] [small]

DATA holds JSONSchemaBench's schemas as schemas.jsonl, and WMT14's newstest2014.en. With `small`,
the workers are the 135M and 360M models in place of the default ones.
"""

import json
import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import jsonschema
import numpy as np
from common import MEDIUM, SMALL
from paired import Entrant
from transformers import AutoTokenizer

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lark import Lark, check
from specfed_mpi.grammars.lexicon import TokenLexicon

WALKS, LONGEST_WALK = 3, 1500
RUNS = 3
CALLS = {"one": (1, 9), "batch": (32, 96)}  # Each case has the prompts of a call, and of all.
FIELDS = {
    "main_subject": {"type": "string"},
    "location": {"type": "string"},
    "topic": {"enum": ["politics", "business", "sport", "culture", "science", "other"]},
    "mentions_a_number": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
EXTRACTION = (
    "Extract these fields from the text as JSON: main_subject, location, topic (politics, "
    "business, sport, culture, science or other) and mentions_a_number (true or false).\n\nText: "
)


def walk(guide, lexicon, closers, draw):
    """Returns a random text of the grammar, or None if it grows too long.

    A third of the free tokens are drawn evenly from the mask, which tests it as no model would.
    """
    output = []
    while len(output) < LONGEST_WALK:
        if (token := guide.forced(output)) is None:
            if (mask := guide.mask(output)) is None:
                raise RuntimeError(guide.error)
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            ending = closers[bits[closers] > 0]
            token = draw.choice(
                ending if len(ending) and draw.random() < 2 / 3 else bits.nonzero()[0]
            )
        if token in lexicon.ends:
            return b"".join(lexicon.spellings()[one] for one in output).decode()
        output.append(int(token))
    return None


def schemas(data):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    lexicon = TokenLexicon(tokenizer, np.arange(len(tokenizer)), [tokenizer.eos_token_id])
    closers = np.array([*lexicon.ends, *(lexicon.split(bytes([b]))[0] for b in b'"}],')])
    counts, seconds, draw = Counter(), [], np.random.default_rng(0)
    check(lexicon, Lark().finished('"a"'))
    for row in map(json.loads, Path(data, "schemas.jsonl").read_text().splitlines()):
        lark, began = Lark(), time.perf_counter()
        try:
            check(lexicon, grammar := lark.finished(lark.json(row["schema"])))
        except InputError as error:
            counts["refused"] += 1
            print(f"{row['id']}: {error}"[:200])
            continue
        seconds.append(time.perf_counter() - began)
        counts["accepted"] += 1
        for _ in range(WALKS):
            try:
                if (text := walk(Guide(lexicon, grammar), lexicon, closers, draw)) is not None:
                    jsonschema.validate(json.loads(text), row["schema"])
                counts["cut outputs" if text is None else "valid outputs"] += 1
            except (RuntimeError, ValueError, jsonschema.ValidationError) as error:
                counts["failed walks" if type(error) is RuntimeError else "INVALID outputs"] += 1
                print(f"{row['id']}: {error!r}"[:300])
    print(dict(counts))
    print(f"Compiling: median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")


def fits(text):
    try:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    except ValueError:
        return False


def extraction(ensemble, lines, size):
    """Prints the speed under the schema over that without it, for calls of `size` prompts.

    The prompts are read into the cache first. Each free output is cut to the length of the
    constrained one, so that both sides have as many tokens to set against that reading.
    """
    calls, tokenizer = len(lines) // size, AutoTokenizer.from_pretrained(SMALL)
    runs = np.zeros((RUNS, 3, 2))  # By run and step, these are the seconds and the tokens.
    fitting = 0
    print("Seconds and tokens so far, of reading, schema and free:")
    for number in range(calls):
        rows = [{"prompt": EXTRACTION + line, "seed": 1} for line in lines[number::calls]]
        reading = ensemble.generate([row | {"max_tokens": 1} for row in rows])
        held = ensemble.generate([row | {"max_tokens": 64, "json_schema": SCHEMA} for row in rows])
        pairs = zip(rows, held[1], strict=True)
        free = ensemble.generate([row | {"max_tokens": len(tokens)} for row, tokens in pairs])
        for step, (seconds, outputs) in enumerate((reading, held, free)):
            runs[RUNS * number // calls, step] += seconds, sum(map(len, outputs))
        print(f"Call {number + 1} of {calls}:", runs.sum(0).round(1).tolist(), flush=True)
        fitting += sum(map(fits, tokenizer.batch_decode(held[1], skip_special_tokens=True)))
    print(f"Calls of {size}: {fitting} of {len(lines)} outputs are whole and valid.")
    for title, added in (("cached", 0), ("not cached", runs[:, :1, 0])):
        speeds = runs[:, 1:, 1] / (runs[:, 1:, 0] + added)
        print(f"  Prompts {title}:", np.sort(speeds[:, 0] / speeds[:, 1]).round(2), flush=True)


def main(data, *cases):
    if "schemas" in cases:
        schemas(data)
    if sizes := [CALLS[case] for case in cases if case not in ("schemas", "small")]:
        news = Path(data, "newstest2014.en").read_text().splitlines()
        with closing(Entrant({"workers": [SMALL, MEDIUM]} if "small" in cases else {})) as ensemble:
            ensemble.generate([{"prompt": EXTRACTION, "max_tokens": 24, "json_schema": SCHEMA}])
            for size, count in sizes:
                extraction(ensemble, news[size :: len(news) // count][:count], size)


if __name__ == "__main__":
    main(*sys.argv[1:])
