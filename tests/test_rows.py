"""No part of a row is dropped or changed on its way to the model."""

import json
from datetime import datetime

import datasets
import pytest
import tiny
from runners import card_of

from specfed_mpi.errors import InputError
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

# It skips roles that it does not know, and has a switch, as Qwen3's does.
PICKY = (
    "{% if tools %}tools={{ tools | tojson }};{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ m.role }}={{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }}{{ c.function.arguments | tojson }})"
    "{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant={% if thinks is false %}!{% endif %}{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "scale", "parameters": {"minimum": 0.5}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return [{"type": "function", "function": {"name": "scale", "arguments": arguments}}]


def batch(url="/v1/chat/completions", **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "m", **body}}


ASK, RESULT = turn("user", "u"), turn("tool", "5")
CALLED = 'user=u;assistant=(scale{"by": 2.5});tool=5;assistant='


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    def saved(template):
        folder = tmp_path_factory.mktemp("model")
        return card_of(tiny.save(folder, tiny.build(), tiny.byte_tokenizer(template)))

    return {"picky": saved(PICKY), "plain": saved(tiny.TEMPLATE)}


@pytest.fixture
def select(tmp_path):
    def select(*rows, **options):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Selection(
            settings := Settings(prompts=str(tmp_path / "p.jsonl"), **options)
        ), settings

    return select


@pytest.fixture
def render(cards):
    def render(selection, settings, card="picky"):
        encoder = PromptEncoder(cards[card], True, datetime.now())
        return [encoder.render(prompt.conversation(settings)) for prompt in selection]

    return render


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            [turn("user", [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}])],
            "user=1\n2;assistant=",
        ),
        ([turn("developer", "d"), turn("User", "u")], "system=d;user=u;assistant="),
        ({"messages": [ASK, turn("assistant", '{"a": ')]}, 'user=u;assistant={"a": '),
        ({"messages": [ASK, turn("assistant", "")]}, "user=u;assistant="),
        ({"messages": json.dumps([ASK])}, "user=u;assistant="),
        ([ASK, turn("assistant", None, tool_calls=call('{"by": 2.5}')), RESULT], CALLED),
        ([ASK, {"role": "assistant", "tool_calls": call({"by": 2.5})}, RESULT], CALLED),
        (
            [ASK, turn("assistant", "", function_call=call('{"by": 2.5}')[0]["function"]), RESULT],
            CALLED,
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "u"},
                    {
                        "from": "function_call",
                        "value": '{"name": "scale", "arguments": {"by": 2.5}}',
                    },
                    {"from": "observation", "value": "5"},
                ],
                "system": "s",
                "tools": json.dumps([TOOL]),
            },
            f"tools={json.dumps([TOOL])};system=s;{CALLED}",
        ),
        (batch(messages=[ASK], tools=[TOOL]), f"tools={json.dumps([TOOL])};user=u;assistant="),
        (batch(messages=[ASK], chat_template_kwargs={"thinks": False}), "user=u;assistant=!"),
        (batch("/v1/completions", prompt="Once upon"), "Once upon"),
        ({"instruction": "i", "input": "j", "output": "o"}, "user=i\n\nj;assistant="),
        (
            {"instruction": "i", "input": "", "history": [["q", "a"]]},
            "user=q;assistant=a;user=i;assistant=",
        ),
    ],
)
def test_what_the_model_reads(select, render, row, text):
    assert render(*select(row)) == [text]


def test_a_rows_template_arguments_beat_the_flags(select, render):
    rows = "a", {"prompt": "b", "chat_template_kwargs": {"thinks": True}}
    texts = render(*select(*rows, chat_template_kwargs='{"thinks": false}'))
    assert texts == ["user=a;assistant=!", "user=b;assistant="]


@pytest.mark.parametrize(
    ("row", "card", "message"),
    [
        ([turn("narrator", "n"), ASK], "picky", "leaves out message 1, whose role is 'narrator'"),
        ({"messages": [ASK], "tools": [TOOL]}, "plain", "leaves out the tools"),
        (
            [ASK, turn("assistant", "", tool_calls=call({})), RESULT],
            "plain",
            "tool calls of message 2",
        ),
        ([turn("user", [{"type": "image_url", "image_url": {}}])], "picky", "'image_url'"),
        ([ASK, turn("assistant", "", tool_calls=call("{"))], "picky", "arguments should be JSON"),
        ([ASK, turn("assistant", "", tool_calls=call({}))], "picky", "ends with a tool call"),
        (batch("/v1/responses", input="u"), "picky", "/v1/responses"),
        (batch("/v1/completions", prompt=["a", "b"]), "picky", "its own row"),
        (
            batch(messages=[ASK], response_format={"type": "yaml"}),
            "picky",
            "response_format that is not supported",
        ),
        (batch(messages=[ASK], min_tokens=20), "picky", "body.min_tokens"),
        (batch(messages=[ASK], brand_new=1), "picky", "body.brand_new"),
        (batch(messages=[ASK], continue_final_message=True), "picky", "continue_final_message"),
        (batch(messages=[ASK], max_tokens=3, max_completion_tokens=4), "picky", "twice"),
        ({"prompt": "a", "stop_token_ids": [3]}, "picky", "stop_token_ids"),
        ({"prompt": "a", "options": {"top_p": 0.5}}, "picky", "options.top_p"),
        (
            {"prompt": "a", "temperature": 31},
            "picky",
            "line 1 sets temperature to 31.*--row-settings off",
        ),
        ({"prompt": "a", "weights": [1]}, "picky", "1 values for 2 workers"),
    ],
)
def test_what_cannot_reach_it_is_refused_by_name(select, render, row, card, message):
    with pytest.raises(InputError, match=message):
        render(*select(row), card)


def test_settings_are_found_wherever_they_stand(select, tmp_path):
    neutral = {"response_format": {"type": "text"}, "stream": False, "min_tokens": 0, "seed": None}
    rows = [
        {"prompt": "a", "Max Tokens": 3, "top_p": float("nan"), "temperature": 0.5, "stop": "\n"},
        {"prompt": "a", "sampling_params": {"max_tokens": 3, "temperature": 0.5, "stop": ["\n"]}},
        batch(
            messages=[ASK],
            max_completion_tokens=3,
            stop="\n",
            extra_body={"temperature": 0.5},
            **neutral,
        ),
    ]
    wanted = {"max_new_tokens": 3, "temperature": 0.5, "stop": ["\n"]}
    selection, _ = select(*rows)
    assert [prompt.settings for prompt in selection] == [wanted] * 3
    assert selection.notes == ["Rows set their own max_new_tokens, stop, temperature."]
    (tmp_path / "p.csv").write_text('prompt,n,weights,logprobs\na,2,"[1, 3]",true\nb,,,\n')
    own = [prompt.settings for prompt in Selection(Settings(prompts=str(tmp_path / "p.csv")))]
    assert own == [{"samples": 2, "weights": [0.25, 0.75], "logprobs": 0}, {}]
    weather = {"prompt": "a", "temperature": 31}
    for options in ({"template": "{temperature}: {prompt}"}, {"row_settings": "off"}):
        assert [prompt.settings for prompt in select(weather, **options)[0]] == [{}]


def test_columns_that_only_some_rows_have(select):
    rows = {"instruction": "a", "output": "x"}, {"instruction": "b", "input": "c", "id": 1.5}
    for template, wanted in [("{prompt}", ["a", "b\n\nc"]), ("{prompt}|{input}", ["a|", "b|c"])]:
        selection, _ = select(*rows, template=template)
        assert [(p.content, p.id) for p in selection] == list(zip(wanted, [None, 1.5], strict=True))
        assert selection.notes == ["These columns are not used: output."]
    assert [p.content for p in select(*rows, template="{input}!{prompt}", limit=1)[0]] == ["!a"]


def test_paths_and_numbers_in_a_template(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"c": [1.50, "x"], "m": {"k": "v"}}')
    template = """{c[0]} {c.1} {c[-1]} {m['k']} {c} {"json": {"a": 1}}"""
    (prompt,) = Selection(Settings(prompts=str(tmp_path / "p.jsonl"), template=template))
    assert prompt.content == '1.50 x x v [1.50, "x"] {"json": {"a": 1}}'


@pytest.mark.parametrize("kind", ["json", "struct"])
def test_arrow_gives_what_the_json_gave(tmp_path, render, kind):
    rows = [
        {"messages": [ASK, turn("assistant", "", tool_calls=call(arguments)), RESULT]}
        for arguments in ({"by": 2.5}, {"to": "x"})
    ]
    features = (
        datasets.Features(messages=datasets.List(datasets.Json())) if kind == "json" else None
    )
    data = datasets.Dataset.from_list(rows, features)
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "p.parquet")
    for source in ({"dataset": str(tmp_path / "saved")}, {"prompts": str(tmp_path / "p.parquet")}):
        settings = Settings(**source)
        texts = render(Selection(settings), settings)
        assert texts == [CALLED, CALLED.replace('"by": 2.5', '"to": "x"')]
