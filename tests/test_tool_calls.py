"""Reasoning and tool calls: how replies are read, and how calls are enforced."""

import json
import random
from datetime import datetime
from functools import cache

import calling
import constraint_oracle
import jsonschema
import numpy as np
import pytest
import site_rig
from bench import MEMORY_BOUND, Bench, rows_of
from constraint_oracle import Language
from hypothesis import given
from hypothesis import strategies as st

from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lexicon import TokenLexicon
from specfed_mpi.intake.base import RunSettings
from specfed_mpi.intake.on_tokens import TokenIntake
from specfed_mpi.models.card import Card
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.replies.formats import THINK_MARKS, ReplyFormat, call_format, signs_in
from specfed_mpi.replies.parsing import ReplyParser, reply_columns
from specfed_mpi.settings import Settings

FORMATS = [name for name in calling.CALLS if name != "unknown"]
PLACE = {"type": "object", "properties": {"floor": {"type": "integer", "maximum": 9}}}
PARAMETERS = {
    "f": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]},
    "find": {
        "type": "object",
        "$defs": {"place": PLACE | {"additionalProperties": False}},
        "properties": {
            "text": {"type": "string", "description": "Any text."},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "unit": {"enum": ["1", "größe"]},
            "Note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "all": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "place": {"$ref": "#/$defs/place"},
        },
        "required": ["code", "text"],
    },
    "wait": {},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]


@cache
def intake_of(*formats):
    tokenizers = [calling.tokenizer(calls) for calls in formats]
    cards = {
        n: Card("m", one, frozenset({1}), 512, 304, {}, ()) for n, one in enumerate(tokenizers)
    }
    lexicon = TokenLexicon(tokenizers[0], np.arange(304), [1])
    run = RunSettings(Settings(workers=list(formats)), datetime.now())
    return TokenIntake(run, cards, lexicon, set(range(304)), None), lexicon


def request_for(*formats, **row):
    intake, _ = intake_of(*formats)
    (request,) = intake.requests(
        Selection(intake.settings, [{"prompt": "a", "tools": TOOLS} | row])
    )
    return request


@cache
def reply_format(calls):
    return request_for(calls).reply


def read(reply, text):
    row = reply_columns(reply, 0, text, True)
    found = [tuple(call["function"].values()) for call in row.get("tool_calls", [])]
    return row.get("reasoning", ""), row.get("content", text), found


@pytest.mark.parametrize("calls", FORMATS)
def test_each_format_is_read(calls):
    reply, call, found = reply_format(calls), calling.CALLS[calls], [("f", {"x": 1})]
    assert read(reply, call) == ("", "", found)
    assert read(reply, f"<think>\nNot {call}\n</think>\n\n{call}") == (f"Not {call}", "", found)
    for broken in (call[:-14], call.replace("1", "1e999" if calls != "xml" else "NaN")):
        assert read(reply, broken) == ("", broken, [])
    if calls != "llama":
        assert read(reply, f"I will look.\n\n{call}") == ("", "I will look.", found)
    assert read(request_for(calls, tool_choice="none").reply, call) == ("", call, [])
    site = calling.tokenizer("unknown")
    site.chat_template = signs_in(calling.template(calls))
    assert call_format(site) == reply.calls


def xml(**values):
    each = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=find>\n{each}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("calls", "text", "arguments"),
    [
        (
            "xml",
            xml(text=" 1\n", code="10", unit="1", Note="None", all="True", tags='["a"]', new="2"),
            [
                {"text": " 1\n", "code": "10", "unit": "1", "Note": None, "all": True}
                | {"tags": ["a"], "new": "2"}
            ],
        ),
        (
            "xml",
            xml(tags="['a', \"b'\"]", place="{'floor': None}", all="[yes"),
            [{"tags": ["a", "b'"], "place": {"floor": None}, "all": "[yes"}],
        ),
        (
            "gemma",
            '<|tool_call>call:find{tags:[<|"|>a, b:"c"<|"|>],place:{floor:2}}<tool_call|>'
            "<|tool_call>call:wait{}<tool_call|>",
            [{"tags": ['a, b:"c"'], "place": {"floor": 2}}, {}],
        ),
        (
            "hermes",
            '<tool_call>{"name": "find", "arguments": {"text": "}</tool_call>"}}</tool_call>\n'
            '<tool_call>{"arguments": "{\\"x\\": 2}", "name": "f"}</tool_call>',
            [{"text": "}</tool_call>"}, {"x": 2}],
        ),
        ("llama", '<|python_tag|>{"type": "function", "name": "wait", "parameters": {}}', [{}]),
        ("llama", '{"name": "Ada", "born": 1815}', []),
        (
            "mistral list",
            '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}, '
            '{"name": "wait", "arguments": {}}]',
            [{"x": 1}, {}],
        ),
        (
            "mistral args",
            '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"x": 1}[TOOL_CALLS]wait[ARGS]{}',
            [{"x": 1}, {}],
        ),
    ],
)
def test_what_models_also_write(calls, text, arguments):
    _, content, found = read(reply_format(calls), text)
    assert [one for _, one in found] == arguments and content == ("" if found else text)
    ids = [
        one["id"] for one in reply_columns(reply_format(calls), 0, text, True).get("tool_calls", [])
    ]
    assert len(set(ids)) == len(ids) and all(len(id_) == 9 and id_.isalnum() for id_ in ids)


def test_a_tokenizers_own_format_is_read_but_not_enforced():
    intake, _ = intake_of("unknown", "unknown", "unknown")
    calls = {"open": "<calls>", "close": "</calls>", "content": "python-call-list"}
    for encoder in intake.encoders.values():
        encoder.card.tokenizer.response_template = {"fields": {"tool_calls": calls}}
    reply = request_for(*["unknown"] * 3).reply
    assert read(reply, "So<calls>[f(x=1)]</calls>") == ("", "So", [("f", {"x": 1})])
    assert "cannot be enforced" in request_for(*["unknown"] * 3, tool_choice="f").error


@pytest.mark.parametrize("marks", THINK_MARKS, ids=lambda marks: marks.sign)
def test_reasoning_is_split_off_only_at_the_start(marks):
    fresh, opened = ReplyFormat(marks), ReplyFormat(marks, is_thinking=True)
    assert read(fresh, f"{marks.open}Hm.{marks.close}So") == ("Hm.", "So", [])
    assert read(opened, f"Hm.{marks.close}So{marks.close}") == ("Hm.", f"So{marks.close}", [])
    assert read(fresh, f"{marks.open}Hm.") == read(opened, "Hm.") == ("Hm.", "", [])
    assert read(fresh, f"So {marks.open}Hm.") == ("", f"So {marks.open}Hm.", [])


def test_a_call_of_gpt_oss_is_not_taken_for_reasoning():
    call, marks = "<|channel|>commentary to=functions.f<|message|>{}", THINK_MARKS[3]
    text = f"{marks.open}Hm.<|end|><|start|>assistant{call}"
    assert read(ReplyFormat(marks), text) == ("Hm.", call, [])


@pytest.mark.parametrize(
    ("row", "stage"),
    [
        ({}, "may think"),
        ({"chat_template_kwargs": {"start": "<think>\n"}}, "thinking"),
        ({"chat_template_kwargs": {"start": "<think>\n\n</think>\n\n"}}, "answering"),
        ({"prefill": "<think>Let me"}, "thinking"),
        ({"prefill": "<think>Hm.</think>So"}, "answering"),
        ({"prefill": "So"}, "answering"),
    ],
)
def test_a_prompt_may_open_or_close_the_reasoning(row, stage):
    turns = [{"role": "user", "content": "Is <think>"}]
    if prefill := row.pop("prefill", None):
        turns.append({"role": "assistant", "content": prefill})
    reply = request_for("hermes", prompt=turns, **row).reply
    assert ["answering", "may think", "thinking"][bool(reply.marks) + reply.is_thinking] == stage


@given(st.sampled_from(FORMATS), st.booleans(), st.data())
def test_streamed_pieces_join_to_the_row(calls, is_thinking, data):
    call = calling.CALLS[calls]
    parts = st.sampled_from(["<think>", "</think>", "\n", " " * 5, "So", "<", call, call[:9]])
    text = "".join(data.draw(st.lists(parts, max_size=7)))
    reply = reply_format(calls)._replace(is_thinking=is_thinking)
    parser, size = ReplyParser(reply, 0), data.draw(st.integers(1, 6))
    pieces = [p for at in range(0, len(text), size) for p in parser.feed(text[at : at + size])]
    pieces += parser.close()
    joined = [
        "".join(piece.text for piece in pieces if piece.kind == kind)
        for kind in ("reasoning", "content")
    ]
    found = [tuple(call["function"].values()) for call in parser.tool_calls]
    assert (*joined, found) == read(reply, text)


def random_reply(calls, seed, **row):
    """Walks through the request's grammar at random, and often tries to close what is open."""
    request, (_, lexicon), draw = request_for(calls, **row), intake_of(calls), random.Random(seed)
    guide, output = Guide(lexicon, request.params.grammar), []
    closers = ['"', "}", "]", "</parameter>", '<|"|>', "</think>", ", ", calling.CALLS[calls][:12]]
    while 1 not in output:
        bits = np.unpackbits(np.frombuffer(guide.mask(output), np.uint8), bitorder="little")
        more = [int(draw.choice(bits.nonzero()[0]))]
        tried = draw.choice([[1], *(lexicon.split(one.encode()) for one in closers)])
        output += more if guide.forbids(output + tried) else tried
    text = b"".join(lexicon.spellings()[token] for token in output[:-1]).decode()
    return read(request.reply, text)


@pytest.mark.parametrize("calls", FORMATS)
def test_every_enforced_call_fits_its_tool(calls):
    replies = [random_reply(calls, seed, tool_choice="required") for seed in range(12)]
    named = {"type": "function", "function": {"name": "find"}}
    only = [random_reply(calls, seed, tool_choice=named) for seed in range(12)]
    single = [
        random_reply(calls, seed, tool_choice="any", parallel_tool_calls=False) for seed in range(6)
    ]
    for _, content, found in replies + only + single:
        assert found and not content
        for name, arguments in found:
            jsonschema.validate(arguments, PARAMETERS[name] | {"additionalProperties": False})
    assert {found[0][0] for *_, found in replies} == PARAMETERS.keys()
    assert {name for *_, found in only for name, _ in found} == {"find"}
    assert {len(found) for *_, found in only + single} == {1}


@pytest.mark.parametrize("calls", FORMATS)
def test_a_free_reply_is_held_only_inside_a_call(calls):
    def allows(text, **row):
        _, lexicon = intake_of(calls)
        guide = Guide(lexicon, request_for(calls, **row).params.grammar)
        return not guide.forbids([*lexicon.split(text.encode()), 1])

    call, strict = calling.CALLS[calls], [{"name": "f", "parameters": PARAMETERS["f"], "strict": 1}]
    wrong = call.replace("1", "true")
    for text in ("", "Hello", call, f"<think>{wrong}</think>\n\n{call}"):
        assert allows(text, tools=strict), text
    assert not allows(wrong, tools=strict) and not allows("<think>Hm.", tools=strict)
    assert not allows(f"{call}\n{call}", parallel_tool_calls=False)
    answers = ["12", "ab", call, wrong]
    assert [allows(text, regex="[0-9]+") for text in answers] == [True, False, True, False]
    assert not request_for(calls).params.grammar


@pytest.mark.parametrize(
    ("formats", "row", "cause"),
    [
        (["hermes", "llama"], {}, "hermes (worker 1): Hermes; llama (worker 2): Llama 3"),
        (["unknown"], {"tool_choice": "required"}, "cannot be enforced"),
        (["hermes"], {"tool_choice": "g"}, "'g', which is not among the tools"),
        (["hermes"], {"tool_choice": "required", "tools": None}, "no tools"),
        (
            ["xml"],
            {"tool_choice": "f", "tools": [{"name": "f", "parameters": {"minProperties": 1}}]},
            "minProperties",
        ),
    ],
)
def test_calls_that_cannot_be_had_are_refused(formats, row, cause):
    assert cause in request_for(*formats, **row).error


def test_a_row_can_choose_the_workers_that_share_a_format():
    assert request_for("hermes", "llama", weights=[0, 1]).reply.calls.name == "Llama 3"


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    return [calling.save_caller(folder / str(nudge), nudge=nudge) for nudge in (1, 2, 3)]


@pytest.fixture(scope="module")
def thinking(callers):
    """Gives rows under means and a product, with the oracle's tokens for them."""
    text = r"(?:(?!</think>)(?:[\x00-\x7f]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3}))*"
    language = Language(rf"(<think>{text}</think>\n{{0,2}})?[ab]{{2}}")
    # Tokens that are parts of characters would need an exact expression for UTF-8.
    pieces = calling.tokenizer("hermes").batch_decode([[token] for token in range(304)])
    bias = {str(token): -100 for token, piece in enumerate(pieces) if not piece.isascii()}
    bias |= {"300": 9, "301": 4.5, "1": 9}  # This lets the reasoning start and end.
    row = {"prompt": "a", "regex": "[ab]{2}", "logit_bias": bias, "max_tokens": 40}
    cases = [(0, "mean"), (1, "mean"), (2, "mean"), (0, "product")]
    wanted = [
        constraint_oracle.generate(
            callers[:2], "aa", language, (seed, 0, 0), 40, (1,), bias=bias, is_product=is_product
        )
        for seed, is_product in ((seed, how == "product") for seed, how in cases)
    ]
    return [row | {"seed": seed, "combine": how} for seed, how in cases], wanted


def test_a_model_thinks_freely_whatever_is_drafted(zoo, callers, thinking):
    rows, wanted = thinking
    assert sum(301 in tokens[2:-2] for tokens in wanted) >= 3  # Drafts run across this mark.
    for drafting in ({"gamma": 8}, {"costs": MEMORY_BOUND}):
        bench = Bench(zoo, workers=callers[:2], draft=callers[2], **drafting)
        assert [row["token_ids"] for row in rows_of(bench, rows)] == wanted


def test_sites_think_and_call_as_ranks_do(world, callers, thinking, tmp_path):
    """A site's template is private, so the coordinator must foresee where it opens reasoning."""
    rows, wanted = thinking
    opened = rows[0] | {"chat_template_kwargs": {"enable_thinking": True}}
    tool = {"name": "f", "parameters": {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}}
    call = {"prompt": "a", "tools": [tool], "tool_choice": "f", "logit_bias": {"301": 100}}
    unforeseen = rows[0] | {"chat_template_kwargs": {"start": "<think>"}}
    prompts, names = tmp_path / "rows.jsonl", ["north", "south"]
    prompts.write_text("\n".join(map(json.dumps, [*rows, opened, call, unforeseen])))
    keys = site_rig.make_federation(tmp_path / "keys", *names)
    sites = (
        site_rig.Site(
            site_rig.invitation_of(keys, name), site_rig.host(model, name), tmp_path / name
        )
        for name, model in zip(names, callers, strict=False)
    )
    job = {"prompts": prompts, "max_new_tokens": 80}
    with site_rig.running(*sites):
        workers = [f"site:{name}" for name in names]
        *found, refused = world.run(**job, workers=workers, federation=keys, ranks=1).rows
    assert [row["token_ids"] for row in found[:-2]] == wanted
    assert found == world.run(**job, workers=callers[:2]).rows[:-1]
    assert found[-2]["reasoning"] and found[-1]["tool_calls"]
    assert "enable_thinking" in refused["error"]


def test_choices_are_scored_after_the_reasoning(zoo, callers):
    bench = Bench(zoo, workers=callers[:2], draft="none")
    bias = {"300": 9, "301": 7}
    (row,) = rows_of(bench, [{"prompt": "a", "one_of": ["a", "b"], "logit_bias": bias}])
    assert row["reasoning"] and row["parsed"] == row["content"]
    a, b = calling.tokenizer("hermes").convert_tokens_to_ids(["a", "b"])
    logs = constraint_oracle.next_logs(callers[:2], "aa", row["token_ids"][:-2], [a, b])
    odds = row["choice_probabilities"]["a"] / row["choice_probabilities"]["b"]
    assert odds == pytest.approx(np.exp(logs[a] - logs[b]), rel=1e-3)


@pytest.mark.parametrize("unit", ["token", "byte"])
def test_a_batch_file_gets_calls_that_can_be_answered(world, callers, tmp_path, unit):
    tool = {"name": "f", "parameters": {"properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}}
    turns, prompts = [{"role": "user", "content": "a"}], tmp_path / "batch.jsonl"

    def answer(**body):
        body |= {"messages": turns, "tools": [{"type": "function", "function": tool}]}
        prompts.write_text(
            json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
        )
        options = {"unit": unit, "chat_template_kwargs": '{"start": "</think>"}'}
        run = world.run(workers=callers[:2], prompts=prompts, max_new_tokens=80, **options)
        output = json.loads((run.folder / "batch_output.jsonl").read_text())
        return run.rows[0], output["response"]["body"]["choices"][0]

    row, choice = answer(tool_choice="f")
    (call,) = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
    arguments = json.loads(call["function"]["arguments"])
    assert arguments == row["tool_calls"][0]["function"]["arguments"] in ({"x": 1}, {"x": 2})
    assert row["text"].startswith("<tool_call>")
    turns += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "3"}]
    assert answer(tool_choice="f")[1]["message"]["tool_calls"][0]["id"] != call["id"]
