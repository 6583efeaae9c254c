"""Constrained output, against its definition."""

import json
import math
import shutil
from collections import Counter
from functools import cache

import constraint_oracle
import document_oracle
import families
import jsonschema
import numpy as np
import oracle
import pytest
import tiny
import torch
from bench import DEAR_DRAFT, DISTANT, MEMORY_BOUND, Bench, rows_of
from constraint_oracle import Language
from scipy.stats import chisquare

from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lexicon import ByteLexicon, Lexicon, TokenLexicon, bits_on_device

SENTENCE = "(she sells|the lazy) [a-z ]{1,5}, sea shells( by the shore)?"
SCHEMA = {
    "type": "object",
    "properties": {
        "shells": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "the fox": {"enum": ["quick", "quiet", "größe"]},
        "dog": {"type": "string", "pattern": "^[a-z]{0,4}$"},
    },
    "required": ["shells", "dog"],
    "additionalProperties": False,
}
SCHEMA_PATTERN = (
    r'\{"shells": \[((true|false)(, (true|false))?)?\], ("the fox": "(quick|quiet|größe)", )?'
    r'"dog": "[a-z]{0,4}"\}'
)
# Each constraint comes with an expression for the same texts.
CONSTRAINTS = [
    ({"regex": SENTENCE}, Language(SENTENCE)),
    ({"json_schema": SCHEMA}, Language(SCHEMA_PATTERN)),
    ({"grammar": 'start: "(" start ")" | "sea" | "seal"'}, Language(r"(\((?1)\)|sea|seal)")),
    ({"grammar": 'root ::= ("the " | "then ") [0-9] [0-9]?'}, Language("then? [0-9]{1,2}")),
]
FAVOURITE = {"5": 100}  # No constraint allows this token, which leaves the others under 1e-40.
# Each row's settings come with the oracle's.
SAMPLING = [
    ({}, {}),
    ({"temperature": 0, "logprobs": 1}, {"temperature": 0}),
    ({"temperature": 1.7, "weights": [3, 1]},) * 2,
    ({"temperature": 0.7, "top_k": 2},) * 2,
    ({"top_p": 0.6, "logit_bias": FAVOURITE}, {"top_p": 0.6, "bias": FAVOURITE}),
    ({"combine": "product"}, {"is_product": True}),
    (
        {"combine": "product", "weights": [1.5, -0.5], "min_p": 0.1},
        {"is_product": True, "weights": [1.5, -0.5], "min_p": 0.1},
    ),
]
DRAFTING = [
    {"gamma": 0, "batch_size": 3},
    {"gamma": 4, "cache_tokens": 160, "reach": 1},
    {"costs": MEMORY_BOUND},
    {"costs": DISTANT, "batch_size": 1},
    {"costs": DEAR_DRAFT, "batch_size": 2},
]
LIMIT = 60
CHAIN = "".join(f"r{n}: r{n + 1}\n" for n in range(12000))  # This overflows llguidance's stack.


def case_rows(cases):
    return [
        {"prompt": "the fox", "seed": case} | CONSTRAINTS[case % 4][0] | SAMPLING[case % 7][0]
        for case in cases
    ]


@cache
def true_tokens(workers, case, **more):
    language, options = CONSTRAINTS[case % 4][1], SAMPLING[case % 7][1] | more
    prompts = ["the fox"] * 2
    return constraint_oracle.generate(
        workers, prompts, language, (case, 0, 0), LIMIT, (1, 2), **options
    )


@pytest.fixture(scope="module")
def bench(zoo):
    return Bench(zoo, max_new_tokens=LIMIT)


@pytest.mark.parametrize("drafting", DRAFTING, ids=range(len(DRAFTING)))
def test_any_draft_and_batch_gives_the_oracles_tokens(zoo, drafting):
    bench, cases = Bench(zoo, max_new_tokens=LIMIT, **drafting), range(8)
    free = {"prompt": "the fox", "seed": 0, "max_tokens": 6}
    *constrained, unconstrained = bench.run([*case_rows(cases), free])
    assert [one.symbols for one in constrained] == [
        true_tokens(tuple(zoo.workers), case) for case in cases
    ]
    assert [one.is_complete for one in constrained] == [
        len(one.symbols) < LIMIT or one.symbols[-1] in zoo.ends for one in constrained
    ]
    assert unconstrained.symbols == oracle.generate(zoo.workers, "the fox", 0, limit=6)
    bench.assert_empty()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_gives_the_oracles_tokens(zoo):
    bench, cases = (
        Bench(zoo, max_new_tokens=LIMIT, gamma=3, device="cuda", dtype="float32"),
        range(8),
    )
    assert [one.symbols for one in bench.run(case_rows(cases))] == [
        true_tokens(tuple(zoo.workers), case) for case in cases
    ]


def test_tempered_models_keep_their_shares_however_small(zoo):
    bench = Bench(zoo, max_new_tokens=LIMIT, temperature_on="models", temperature=0.02)
    assert [one.symbols for one in bench.run(case_rows([0, 7]))] == [
        true_tokens(tuple(zoo.workers), case, on_models=True, temperature=0.02) for case in (0, 7)
    ]


def test_bytes_are_the_oracles(zoo, three):
    cases = [0, 1, 3, 5]
    for drafting in ({"gamma": 1, "reach": 1}, {"costs": MEMORY_BOUND}):
        bench = Bench(zoo, workers=three[:2], draft=three[2], max_new_tokens=LIMIT * 2, **drafting)
        rows = rows_of(bench, case_rows(cases))
        assert [row["text"] for row in rows] == [true_text(three[:2], case) for case in cases]
        assert rows[1]["parsed"] == json.loads(rows[1]["text"])


def test_reasoning_on_bytes_is_the_oracles(zoo, three, tmp_path):
    """Two of the models' words stand for the marks, so that a reply soon holds both."""
    workers = [shutil.copytree(one, str(tmp_path / str(n))) for n, one in enumerate(three[:2])]
    file = tmp_path / "0" / "tokenizer_config.json"
    marks = {"fields": {"thinking": {"open": "the", "close": "sea"}}, "start_anchor": "]"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": marks}))
    language, wanted = Language(r"(the((?!sea).)*sea\n{0,2})?[0-9]{2}"), []
    for seed in range(3):
        readers = [
            constraint_oracle.Reader(name, "the fox", given, language)
            for name, given in zip(three, [b"", b" "], strict=False)
        ]
        wanted.append(constraint_oracle.generate_bytes(readers, (seed, 0, 0)))
    bench = Bench(zoo, workers=workers, draft=three[2], max_new_tokens=200, costs=MEMORY_BOUND)
    rows = rows_of(bench, [{"prompt": "the fox", "regex": "[0-9]{2}", "seed": n} for n in range(3)])
    assert [row["text"] for row in rows] == wanted
    assert any(row.get("reasoning") and row["content"].isdigit() for row in rows)


@cache
def true_text(workers, case):
    readers = [
        constraint_oracle.Reader(name, "the fox", given, CONSTRAINTS[case % 4][1])
        for name, given in zip(workers, [b"", b" "], strict=True)
    ]
    return constraint_oracle.generate_bytes(readers, (case, 0, 0), **SAMPLING[case % 7][1])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return tuple(families.build(tmp_path_factory.mktemp("families")))


def fit(seen, chances):
    total = sum(seen.values())
    assert seen.keys() <= chances.keys()
    return chisquare([seen[key] for key in chances], [total * p for p in chances.values()]).pvalue


def test_samples_follow_the_mean_masked_after_mixing(tmp_path, zoo):
    words = tiny.word_tokenizer()
    workers = [
        tiny.save(tmp_path / str(n), tiny.build(seed=n, nudge=n, vocab_size=8), words)
        for n in (1, 2)
    ]
    bench = Bench(zoo, workers=workers, draft=workers[0], gamma=2, batch_size=500)
    row = {"prompt": "a b", "regex": " [abc] [de]", "n": 1500}
    seen = Counter(tuple(one.symbols[:2]) for one in bench.run([row]))

    def chances(mask_first):
        def step(before, allowed):
            each = np.array([oracle.distribution(w, "a b", before)[allowed] for w in workers])
            p = (each / each.sum(1, keepdims=True) if mask_first else each).sum(0)
            return zip(allowed, p / p.sum(), strict=True)

        return {(a, b): p * q for a, p in step([], [2, 3, 4]) for b, q in step([a], [5, 6])}

    assert fit(seen, chances(mask_first=False)) > 1e-3
    assert fit(seen, chances(mask_first=True)) < 1e-6


CHOICES = ["sea", "sea shells", "she", "the fox", "the dog"]


def true_probabilities(workers, prompts, before=(), ends=(1, 2), **options):
    encode = oracle.load(workers[0])[1].encode
    paths = [(c, (*encode(c, add_special_tokens=False), end)) for c in CHOICES for end in ends]
    found = dict.fromkeys(CHOICES, 0.0)
    for choice, path in paths:
        p = 1.0
        for n, token in enumerate(path):
            allowed = sorted({other[n] for _, other in paths if other[:n] == path[:n]})
            if len(allowed) > 1:
                read = (*before, *path[:n])
                logs = constraint_oracle.next_logs(workers, prompts, read, allowed, **options)
                p *= math.exp(logs[token] - np.logaddexp.reduce(logs))
        found[choice] += p
    return found


def test_choices_come_with_the_probabilities_that_they_are_drawn_with(zoo, bench):
    row = {"prompt": "a", "one_of": CHOICES}
    mean, product, only = rows_of(
        bench, [row, row | {"combine": "product", "top_k": 1}, row | {"one_of": ["yes"]}]
    )
    assert mean["parsed"] == mean["text"] in CHOICES
    wanted = true_probabilities(zoo.workers, "aa")
    assert mean["choice_probabilities"] == pytest.approx(wanted, rel=1e-3)
    wanted = true_probabilities(zoo.workers, "aa", is_product=True)
    assert product["choice_probabilities"] == pytest.approx(wanted, rel=1e-3)
    assert only["choice_probabilities"] == {"yes": 1.0}
    seen = Counter(one.choice for one in bench.run([row | {"n": 200}]))
    assert fit(seen, mean["choice_probabilities"]) > 1e-3
    bench.assert_empty()


def test_choices_that_part_at_once_are_read_once(bench):
    rows = []
    for choices in ("ab", "abcdefghijklmnop"):
        (sequence,) = bench.run([{"prompt": "Grüße", "one_of": list(choices)}])
        assert sum(sequence.choice_probabilities.values()) == pytest.approx(1)
        rows.append(bench.rows_run())
    assert rows[1] <= rows[0]


def test_an_abort_while_choices_are_scored_leaves_nothing(zoo):
    bench = Bench(zoo, batch_size=2)
    (request,) = bench.add([{"prompt": "a", "one_of": CHOICES}])
    while not bench.engine.scheduler._scorings:
        assert not bench.engine.is_idle
        bench.step()
    bench.step()
    bench.engine.abort(request)
    assert not bench.finish() and not bench.engine.scheduler._scorings
    bench.assert_empty()


def test_choices_on_bytes_have_the_probabilities_of_their_forks(zoo, three):
    bench = Bench(zoo, workers=three[:2], draft="none")
    (row,) = rows_of(bench, [{"prompt": "the fox", "one_of": ["sea", "seal", "the"]}])

    def probability(text, symbol):
        each = []
        for name, given in zip(three, [b"", b" "], strict=False):
            reader = constraint_oracle.byte_oracle.Reader(name, "the fox", given + text)
            each.append(reader.read(symbol)[symbol])
        return sum(each)

    s, t, end, longer = (
        probability(*pair) for pair in [(b"", 115), (b"", 116), (b"sea", 255), (b"sea", 108)]
    )
    wanted = {"sea": s * end / (end + longer), "seal": s * longer / (end + longer), "the": t}
    wanted = {choice: p / (s + t) for choice, p in wanted.items()}
    assert row["choice_probabilities"] == pytest.approx(wanted, rel=1e-3)


def test_documents_weigh_the_workers_under_a_constraint(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    passages = ["The fox keeps shells.", "A fox sleeps."]
    files = [tmp_path / "north.txt", tmp_path / "south.txt"]
    for file, passage in zip(files, passages, strict=True):
        file.write_text(passage)
    bench = Bench(zoo, documents=list(map(str, files)), max_new_tokens=LIMIT)
    row = {"prompt": "fox", "regex": SENTENCE, "seed": 0}
    rows = [row, row | {"combine": "product"}, {"prompt": "fox", "one_of": CHOICES}]
    *sentences, label = rows_of(bench, rows)
    prompts = [document_oracle.prompt_of("fox", passage) for passage in passages]
    weights = list(document_oracle.weights(zoo.workers, prompts, "fox"))
    arguments = zoo.workers, prompts, CONSTRAINTS[0][1], (0, 0, 0), LIMIT, (1, 2)
    assert [one["token_ids"] for one in sentences] == [
        constraint_oracle.generate(*arguments, weights=weights, is_product=is_product)
        for is_product in (False, True)
    ]
    wanted = true_probabilities(zoo.workers, prompts, weights=weights)
    assert label["choice_probabilities"] == pytest.approx(wanted, rel=1e-3)


def test_forced_text_takes_no_round(zoo):
    bench = Bench(zoo, gamma=0)
    (sequence,) = bench.run([{"prompt": "a", "regex": f"[01]{tiny.TEXT}!"}])
    assert len(bench.rounds) == 1 and sequence.is_complete
    assert {position.guess_source for position in sequence.positions[1:]} == {"grammar"}


def test_a_prompts_last_space_and_a_templates_are_healed(zoo, three):
    raw, spaced = Bench(zoo, chat="off"), Bench(zoo, workers=three[1:2], draft="none")
    for bench, prompt in [(raw, "she sells "), (spaced, "the fox")]:
        rows = [{"regex": "shells|the"}, {"one_of": ["shells", "the"]}, {"regex": "shells"}]
        tokenizer = bench.deployment.cards[0].tokenizer
        for sequence in bench.run([row | {"prompt": prompt} for row in rows]):
            assert sequence.output().text in ("shells", "the")
            assert tokenizer.convert_ids_to_tokens(sequence.symbols[0])[0] in "Ġ▁"


def test_a_job_takes_files_and_rows_and_parses_only_whole_output(world, zoo, tmp_path):
    schema, prompts = tmp_path / "schema.json", tmp_path / "prompts.jsonl"
    schema.write_text(json.dumps(SCHEMA, indent=1), "utf-8-sig")
    number = {"type": "number", "minimum": 0.25, "maximum": 0.25}
    rows = [
        {},
        {"max_tokens": 5},
        {"stop": "dog"},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": number},
            }
        },
        {"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}},
        {"extra_body": {"structured_outputs": {"choice": [1.50]}}},
        {"guided_regex": r"a/\d"},
        {"response_format": {"type": "text"}, "max_tokens": 3},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"grammar": str(schema)},
    ]
    prompts.write_text("\n".join(json.dumps(row | {"prompt": "a"}) for row in rows))
    job = {"workers": zoo.workers, "prompts": prompts, "json_schema": schema, "max_new_tokens": 70}
    run = world.run(**job)
    whole, cut, stopped, quarter, empty, choice, matched, free, refused, no_file = run.rows
    jsonschema.validate(whole["parsed"], SCHEMA)
    assert "parsed" not in cut | stopped | matched | free and cut["finish_reason"] == "length"
    assert (quarter["parsed"], empty["parsed"], choice["parsed"]) == (0.25, {}, "1.5")
    assert matched["text"][:2] == "a/" and matched["text"][2:] in list("0123456789")
    assert free["token_ids"] == oracle.generate(zoo.workers, "a", 7, limit=3)
    assert "uniqueItems" in refused["error"] and "neither Lark nor GBNF" in no_file["error"]
    schema.write_text('{"type": "object"}')
    assert "--json-schema was" in world.refusal(**job, out=run.folder)
    schema.write_text('{\n "type": "object",\n}')
    assert "line 2 column 18" in world.refusal(**job)
    assert '"not"' in world.refusal(**job | {"json_schema": {"not": {}}})
    wrapped = {"name": "n", "schema": SCHEMA}
    assert "no JSON schema" in world.refusal(**job | {"json_schema": wrapped})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"grammar": "start: a\na[temperature=0.1]: /[ab]/"}, "temperature"),
        ({"json_schema": {"const": "a" * 2**18}}, "the limit is 262,144"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "?start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "GBNF is malformed"),
        ({"grammar": f'start: r0\n{CHAIN}r12000: "a"'}, "nested too deeply"),
        ({"json_schema": {"$ref": "#"}}, "allows no text"),
        ({"grammar": 'start: word "!"\nword[max_tokens=3]: /[a-z]+/'}, "max_tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(bench, row, cause):
    (sequence,) = bench.run([row | {"prompt": "a"}])
    assert cause in sequence.error and not sequence.symbols


def test_a_grammar_that_fails_midway_fails_only_its_sample(bench):
    branches = " | ".join(f'"{number}"' for number in range(3000))
    grammar = f"start: /[ab]/ /[cd]/ wide\nwide: {branches.replace(' | ', ' wide | ')}"
    rows = [{"prompt": "a", "grammar": grammar}, {"prompt": "a", "regex": "[ab]{3}"}]
    failed, other = bench.run(rows)
    assert "The constraint cannot be followed" in failed.error and not failed.has_bad_logits
    assert other.is_complete


@pytest.mark.parametrize("row", [{"json_schema": SCHEMA}, {"one_of": ["the fox", "the dog"]}])
def test_a_guide_is_the_same_after_any_guesses(bench, row):
    (sequence,) = bench.run([row | {"prompt": "a"}])
    lexicon, grammar = bench.deployment.unit.lexicon, sequence.request.params.grammar
    guide, draw = Guide(lexicon, grammar), np.random.default_rng(0)
    for length in draw.integers(len(sequence.symbols) + 1, size=200):
        output = sequence.symbols[:length] + draw.integers(300, size=draw.integers(3)).tolist()
        assert guide.forced(output) == Guide(lexicon, grammar).forced(output)
        assert guide.mask(output) == Guide(lexicon, grammar).mask(output)
        assert guide.forbids(output) == Guide(lexicon, grammar).forbids(output)
    assert not guide.error


def test_masks_unpack_alike_on_any_device():
    packed = np.random.default_rng(0).integers(256, size=(3, 32), dtype=np.uint8)
    masks, lexicon = [row.tobytes() for row in packed], ByteLexicon(range(255))
    on_cpu = lexicon.unpacked(masks, torch.arange(256))
    assert torch.equal(bits_on_device(torch.from_numpy(packed)), on_cpu)
    assert lexicon.unpacked(masks, torch.arange(256, device="meta")).device.type == "meta"
    lexicon.ids = np.array([0, 9, 255])
    assert torch.equal(lexicon.unpacked(masks, torch.tensor([0, 9, 255])), on_cpu[:, [0, 9, 255]])


def test_a_run_without_constraints_builds_no_tables(zoo, monkeypatch):
    monkeypatch.delattr(Lexicon, "matcher")
    monkeypatch.delattr(TokenLexicon, "_spellings")
    assert Bench(zoo, max_new_tokens=4).run(["a"])[0].symbols
