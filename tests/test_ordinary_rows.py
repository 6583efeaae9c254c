"""Rows as data sets, spreadsheets and other engines' clients write them."""

import json

import oracle
import pandas
import pytest

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

TOOL = {"type": "function", "function": {"name": "scale"}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, table=None, **options):
        path = tmp_path / ("p.csv" if table else "p.jsonl")
        path.write_text(table or "".join(json.dumps(row) + "\n" for row in rows))
        return list(Selection(Settings(prompts=str(path), **options)))

    return read


def request(**body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": "a", "url": url, "body": body}


@pytest.mark.parametrize(
    ("given", "choices", "reference"),
    [
        ({"It is white.": 1, "It is green.": 0}, ["It is white.", "It is green."], "It is white."),
        ({"yes": 0.0, "no": 1.0}, ["yes", "no"], "no"),
        ({"yes": "1", "no": "0"}, ["yes", "no"], "yes"),
        ({"yes": False, "no": True}, ["yes", "no"], "no"),
        ({"good": 1, "fair": 0.5, "fine": 1}, ["good", "fair", "fine"], ["good", "fine"]),
        ({"cat": 0, "dog": 0}, ["cat", "dog"], None),
        ({"7": 0, "8": 1, "9": 0}, ["7", "8", "9"], "8"),
        ({"choices": ["x", "y"], "labels": [0, 1]}, ["x", "y"], "y"),
        # In these, the keys are labels.
        ({"A": 12, "B": 1}, ["12", "1"], None),
        ({"A": 0.5, "B": 0.25}, ["0.5", "0.25"], None),
        ({"A": "1", "B": "0"}, ["1", "0"], None),
    ],
)
def test_choices_may_be_keys_that_a_score_marks(read, tmp_path, given, choices, reference):
    frame = pandas.DataFrame([{"question": "q", "targets": json.dumps(given)}])
    rows = {"question": "q", "targets": given}
    for (prompt,) in (
        read(rows, choices_field="targets"),
        read(table=frame.to_csv(index=False), choices_field="targets"),
    ):
        assert (prompt.choices, prompt.reference) == (choices, reference)


def test_marked_choices_are_never_guessed_at_or_shown_to_the_models(read):
    row = {"question": "q", "targets": {"yes": 1, "no": 0}, "answer": "B"}
    assert read(row, choices_field="targets", reference_field="answer")[0].reference == "no"
    with pytest.raises(InputError, match="would see the answer"):
        read(row, choices_field="targets", template="{prompt} {targets}")
    row["targets"] = {"choices": ["x", "y"], "labels": [0, 1]}
    (prompt,) = read(row, choices_field="targets", template="{prompt} {targets.choices[1]}")
    assert prompt.content == "q y"
    for unclear, message in [
        ({"yes": 1, "no": float("nan")}, "only some of its choices"),
        ({"A": 1, "B": 0}, "labels or the choices"),
        ({"choices": ["x", "y"], "labels": [1]}, "a label of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            read(row | {"targets": unclear}, choices_field="targets")


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ({"seed": -1, "max_tokens": -1}, {}),
        ({"seed": -2}, {"seed": 2**63 - 2}),
        ({"tool_choice": "none", "parallel_tool_calls": False, "function_call": "none"}, {}),
        ({"tools": [TOOL], "tool_choice": "none", "parallel_tool_calls": False}, {"tools": []}),
        (
            {"tools": [TOOL], "tool_choice": "any", "parallel_tool_calls": False},
            {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": "off"},
        ),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"cache_prompt": True, "keep_alive": "5m", "top_k": -1.0}, {"top_k": 0}),
    ],
)
def test_what_other_engines_accept(read, body, settings):
    assert read(request(prompt="a", **body))[0].settings == settings


def test_what_cannot_be_honoured_is_still_refused(read):
    with pytest.raises(InputError, match="names no function"):
        read(request(prompt="a", tool_choice={"type": "file_search"}), tools=[TOOL])
    with pytest.raises(InputError, match="its own row"):
        read(request(prompt=[[5], [6]]))
    with pytest.raises(InputError, match="no template"):
        read(request(prompt=[5]), template="Q: {prompt}")


def test_numbers_as_spreadsheets_write_them(read):
    header = "prompt;temperature;Max Tokens;presence_penalty;seed;echo;min_tokens\n"
    rows = f"a;0,7;16,00;\N{MINUS SIGN},5;{2**60 + 1};FALSE;0\nb;1,000;1000;1E-01;-1;;\n"
    assert [prompt.settings for prompt in read(table=header + rows)] == [
        {"temperature": 0.7, "max_new_tokens": 16, "presence_penalty": -0.5, "seed": 2**60 + 1},
        {"temperature": 1, "max_new_tokens": 1000, "presence_penalty": 0.1},
    ]
    for unclear in ("1.000", "1,000"):
        with pytest.raises(InputError, match=r"line 2 .*fraction or thousands"):
            read(table=f"prompt;max_tokens\na;{unclear}\n")


def test_token_ids_as_a_prompt_and_a_top_p_of_zero_run(world, zoo, tmp_path):
    rows = [request(prompt=[5, 6, 7], top_p=0), request(prompt=[[5, 6, 7]], temperature=0)]
    (path := tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = world.run(workers=zoo.workers[:1], prompts=path, max_new_tokens=6)
    tokens = run.tokens[0]
    greedy = oracle.logprobs(zoo.workers[:1], (5, 6, 7), tokens, None)[0].argmax(-1)
    assert run.tokens == [list(greedy[:6])] * 2
    answers = map(json.loads, (run.folder / "batch_output.jsonl").read_text().splitlines())
    assert [a["response"]["body"]["usage"]["prompt_tokens"] for a in answers] == [3, 3]
