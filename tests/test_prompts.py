"""The text that reaches the model is the text that the user wrote."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specfed_mpi.errors import InputError
from specfed_mpi.prompts import files
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.settings import Settings

TEXTS = [
    "NA",
    "null",
    "007",
    "2024-01-02",
    '"Quoted," she said',
    "a\u2028b\x85c",
    " {x} Grüße; ",
    "1.50",
]
ROWS = [{"prompt": text, "answer": f"r{number}"} for number, text in enumerate(TEXTS)]


def table(rows, delimiter=",", header=None):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return out.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN = {
    "p.txt": "\n".join(TEXTS) + "\n",
    "p.en": "\n".join(TEXTS) + "\n",
    "p.jsonl": json_lines([row | {"extra": [1, "x", None][n % 3]} for n, row in enumerate(ROWS)]),
    "p.json": json.dumps(ROWS, indent=1) + "\n",
    "strings.json": json.dumps(TEXTS) + "\n",
    "p.csv": table(ROWS),
    "semicolons.csv": table(ROWS, ";", [" PROMPT ", "Answer"]),
    "hinted.csv": "sep=|\n" + table(ROWS, "|"),
    "tabs.csv": table(ROWS, "\t"),
    "p.tsv": table(ROWS, "\t"),
    "sheet.txt": table(ROWS, "\t"),
}
SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no final newline": lambda text: text[:-1],
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, references=None, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if references is not None:
            (tmp_path / "refs.de").write_text(references)
            options["references"] = str(tmp_path / "refs.de")
        return list(Selection(Settings(prompts=str(tmp_path / name), **options)))

    return read


def contents(prompts):
    return [prompt.content for prompt in prompts]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(read, name, saved):
    text = SAVED[saved](CLEAN[name])
    prompts = read(name, text)
    assert contents(prompts) == TEXTS
    assert [prompt.index for prompt in prompts] == list(range(len(TEXTS)))
    assert read(name.upper() + ".GZ", gzip.compress(text.encode())) == prompts
    assert read(name, text.encode("utf-16"), encoding="utf-16") == prompts


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table(texts, delimiter):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "p.csv")
        path.write_text(table([{"n": 1, "prompt": text} for text in texts], delimiter))
        assert contents(Selection(Settings(prompts=str(path)))) == texts


def test_a_space_after_each_separator(read):
    (prompt,) = read("p.csv", 'id, prompt, answer\n1, "a, b", c\n', reference_field="answer")
    assert (prompt.content, prompt.reference) == ("a, b", "c")


def test_parquet(read):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), out)
    assert contents(read("p.parquet", out.getvalue())) == TEXTS
    assert contents(read("p.parquet.gz", gzip.compress(out.getvalue()))) == TEXTS


def test_data_sets(tmp_path):
    rows = [{"translation": {"en": text, "de": f"r{n}"}} for n, text in enumerate(TEXTS)]
    data = datasets.Dataset.from_list(rows)
    data.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(test=data, train=data.select([0])).save_to_disk(tmp_path / "splits")
    data.to_parquet(tmp_path / "hub/de-en/test-00000-of-00001.parquet")
    (tmp_path / "hub/README.md").write_text(
        "---\nconfigs:\n- config_name: de-en\n  data_dir: de-en\n---\n"
    )
    for name, subset in [("saved", None), ("splits", None), ("hub", "de-en")]:
        options = {"dataset": str(tmp_path / name), "subset": subset, "field": "translation.en"}
        prompts = list(Selection(Settings(**options, reference_field="translation.de")))
        assert (contents(prompts), prompts[2].reference) == (TEXTS, "r2")
    with pytest.raises(InputError, match="test, train"):
        Selection(Settings(dataset=str(tmp_path / "splits"), split="dev"))
    with pytest.raises(InputError, match=r"translation\.en"):
        Selection(Settings(dataset=str(tmp_path / "saved")))
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/test.csv").write_text("prompt\n007\nNA\n")
    assert contents(Selection(Settings(dataset=str(tmp_path / "plain")))) == ["007", "NA"]


def test_only_the_chosen_split_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "data/test.parquet")
    datasets.Dataset.from_list(ROWS[:2]).to_parquet(tmp_path / "data/train.parquet")
    name = str(tmp_path / "data")
    assert contents(Selection(Settings(dataset=name))) == TEXTS
    assert [path.name for path in tmp_path.glob("cache/**/*.arrow")] == ["data-test.arrow"]
    assert contents(Selection(Settings(dataset=name, split="train+test[:1]"))) == [*TEXTS[:2], "NA"]
    with pytest.raises(InputError, match="no split 'dev'"):
        Selection(Settings(dataset=name, split="dev"))


def test_columns_and_templates(read, tmp_path):
    rows = '{"id": 7, "turns": ["{lang} {0}", "b"], "lang": 1.50, "ref": ["x", "y"]}\n'
    rows += '{"turns": [""], "lang": ""}\n'
    template = r"{lang}: {prompt} \boxed{} {{a}} {2} {a, b} {{{id}}}"
    first, second = read("p.jsonl", rows, field="turns.0", template=template, reference_field="ref")
    assert first.content == r"1.50: {lang} {0} \boxed{} {a} {2} {a, b} {7}"
    assert (first.id, first.reference, first.is_empty) == (7, ["x", "y"], False)
    assert (second.id, second.reference, second.is_empty) == (None, None, True)
    (tmp_path / "template").write_bytes(b"\xef\xbb\xbfQ: {prompt}\r\n\\neq A:\r\n")
    (prompt,) = read(
        "p.csv", "key,text\n007,hi\n", template_file=str(tmp_path / "template"), id_field="key"
    )
    assert (prompt.content, prompt.id) == ("Q: hi\n\\neq A:", "007")


def test_conversations(read):
    turns = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "u"}]},
    ]
    wanted = [{"role": "system", "content": "s"}, {"role": "user", "content": "Say u"}]
    for row in (
        {"messages": turns},
        {"custom_id": "a", "body": {"model": "m", "messages": turns}},
        turns,
    ):
        assert contents(read("p.jsonl", json_lines([row]), template="Say {prompt}")) == [wanted]


@pytest.mark.parametrize(
    ("prompts", "references", "wanted"),
    [
        ("a\n\nb\n", "A\n\nB\n", ["A", "B"]),
        ("a\n\nb\n", "A\nB", ["A", "B"]),
        ("a\nb\n\n\n", "\nA\n\nB\n", ["A", "B"]),
        ("a\n\nb\n", "A\nX\nB\n", ["A", "B"]),
        ("a\nb\nc\n", "A\n\nC\n", ["A", None, "C"]),
        ("a\nb\n", "A\n\n", ["A", None]),
    ],
)
def test_references_stay_aligned(read, prompts, references, wanted):
    assert [prompt.reference for prompt in read("p.txt", prompts, references)] == wanted


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("p.txt", "a\nb\n", {"references": "A\n", "limit": 1}, "2 prompts, but .* 1 references"),
        ("p.txt", "a\nb\n", {"references": "A\nB\nC\n"}, "2 prompts, but .* 3 references"),
        ("p.txt", "a\n\nb\nc\n", {"references": "A\nB\n\nC\n"}, "Line 2 is blank in only one"),
        ("p.txt", "Grüße".encode("cp1252"), {}, "--encoding"),
        ("p.txt", "ab".encode("utf-16-le"), {}, "--encoding utf-16"),
        ("p.txt", "a", {"encoding": "klingon"}, "unknown encoding"),
        ("p.txt", "\n\n", {}, "no prompts"),
        ("p.txt", "a", {"field": "x"}, "no columns"),
        ("p.txt", "a", {"template": "{promt}"}, "no row has the column 'promt'"),
        ("p.txt", "a", {"template": "{{prompt}}"}, "no {prompt}"),
        ("p.txt.gz", "not gzip", {}, "Cannot read"),
        ("p.xlsx", "PK", {}, "Export as"),
        ("p.parquet", "text", {}, "Cannot read"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', {}, "line 3 is not JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"other": "b"}\n', {}, "line 2: name the prompt's column"),
        (
            "p.jsonl",
            '{"q": "a"}\n{"other": "b"}\n',
            {"field": "q"},
            "line 2: there is no column 'q'",
        ),
        ("p.jsonl", '"\\ud83d"\n', {}, "line 1 holds half"),
        ("p.jsonl", '{"question": "a", "text": "b"}', {}, "--field.* question, text"),
        ("p.jsonl", '{"prompt": "a"}', {"reference_field": "anser"}, "no row has .*anser"),
        ("p.jsonl", '{"prompt": ["a"]}', {}, "turns.0"),
        ("p.jsonl", json.dumps(ROWS, indent=1), {}, "line 1 .*--format json"),
        ("p.jsonl", json.dumps(ROWS), {}, "--format json"),
        ("p.txt", "English\tGerman\nHello\tHallo\n", {}, "--format tsv.*--format txt"),
        ("p.txt", "prompt\na\nb\n", {}, "--format tsv"),
        ("p.txt", table(ROWS), {}, "--format csv"),
        ("p.txt", json_lines(ROWS), {}, "--format jsonl"),
        ("p.jsonl", '{"prompt": "a"}', {"template": "{context} {prompt}"}, "{{context}}"),
        ("p.jsonl", '{"prompt": "a", "x": 1}', {"template": "{x:.2f} {prompt}"}, "'x:.2f'"),
        ("p.jsonl", '{"prompt": "a", "x": 1}', {"template": "{{ x }} {prompt}"}, "Write {x}"),
        ("p.jsonl", '{"prompt": "a", "c": [1]}', {"template": "{c[1]} {prompt}"}, r"'c\[1\]'"),
        (
            "p.jsonl",
            '{"prompt": "a"}\n{"prompt": "b", "7": 1}',
            {"template": "{7} {prompt}"},
            "only some",
        ),
        (
            "p.jsonl",
            '{"prompt": "a", "c": [1]}',
            {"template": "{c[0]}", "reference_field": "c.0"},
            "see the answer",
        ),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', {}, r"line 2 .*\.jsonl"),
        ("p.csv", "My prompts\nid,prompt\n1,a\n", {}, "--skip-lines 1"),
        ("p.csv", "My prompts\nprompt\na\n", {}, "My prompts.*--skip-lines"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c,d\n', {}, "line 4 has more cells"),
        ("p.tsv", 'prompt\n"Hi," she said\n', {}, "line 2 .*--quoting off"),
        ("p.csv", "prompt,prompt\na,b\n", {}, "twice"),
        (
            "p.csv",
            table(ROWS),
            {"template": "{prompt} {Answer}", "reference_field": "answer"},
            "see the answer",
        ),
    ],
)
def test_refusals_name_the_cause(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


def test_the_flags_that_refusals_name_work(read):
    assert contents(read("p.csv", "Title\n" + table(ROWS), skip_lines=1)) == TEXTS
    assert contents(read("p.txt", "a\tb\nc\td\n", format="txt")) == ["a\tb", "c\td"]
    assert contents(read("p.txt", "a\tb\nc\td\n", field="b")) == ["d"]
    assert contents(read("p.jsonl", json.dumps(ROWS, indent=1), format="json")) == TEXTS
    assert contents(read("p.tsv", 'prompt\n"Hi," she said\n', quoting="off")) == ['"Hi," she said']


def test_limits_stop_the_reading(read, monkeypatch):
    assert contents(read("p.jsonl", '"a"\n"b"\nbroken\n', limit=2)) == ["a", "b"]
    monkeypatch.setattr(files, "MAX_LINE", 10)
    assert contents(read("p.txt", "x" * 10 + "\r\n")) == ["x" * 10]
    with pytest.raises(InputError, match="line 2 is over the limit"):
        read("p.txt", "a\n" + "x" * 50)


def test_shuffle_then_limit_then_shard(read):
    text = "".join(f"{number}\n" for number in range(100))
    order = [prompt.index for prompt in read("p.txt", text, shuffle=3)]
    assert sorted(order) == list(range(100)) != order
    assert order != [prompt.index for prompt in read("p.txt", text, shuffle=4)]
    shard = read("p.txt", text, shuffle=3, limit=10, shard="1/3", out="x")
    assert [(p.index, p.content) for p in shard] == [(index, str(index)) for index in order[1:10:3]]
