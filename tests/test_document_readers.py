"""Each kind of file gives all of its text, and splitting loses none of it."""

import gzip
import json
import textwrap

import pyarrow
import pyarrow.parquet
import pytest
from document_files import PICTURE, page_of, paragraph, pdf, run, write_docx, write_files
from hypothesis import given
from hypothesis import strategies as st

from specfed_mpi.documents import splitting
from specfed_mpi.documents.faults import Unusable
from specfed_mpi.documents.readers import read_texts
from specfed_mpi.documents.splitting import MAX_BYTES, split_passages

ROWS = [("7", "Grüße, Köln"), ("b", 'Two\n"lines"')]
OBJECTS = [{"id": 7, "text": ROWS[0][1]}, {"id": "b", "text": ROWS[1][1], "year": 1}]
JSON_LINES = "\n".join(map(json.dumps, OBJECTS))


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, encoding="utf-8"):
        if content is not None:
            write_files(tmp_path, {name: content})
        return list(read_texts(name, tmp_path / name, encoding))

    return read


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "Grüße\nKöln", "utf-8"),
        ("a.MD", "\ufeffGrüße\r\nKöln", "utf-8"),
        ("a.txt", "Grüße\rKöln".encode("utf-16"), "utf-16"),
        ("a.htm", "Gr&uuml;ße<BR>Köln".encode("cp1252"), "cp1252"),
        ("a.html", '<meta charset="ISO-8859-1">Grüße<br/>Köln'.encode("cp1252"), "utf-8"),
        ("a.html", '\ufeff<meta charset="ISO-8859-1">Grüße<br/>Köln', "utf-8"),
        ("a.pdf", pdf(page_of("Grüße", "Köln")), "utf-16"),
    ],
    ids=range(7),
)
def test_encodings_and_line_ends(read, name, content, encoding):
    assert read(name, content, encoding) == [(name, "Grüße\nKöln")]


def test_html_keeps_its_structure_and_leaves_out_code(read):
    page = """<!doctype html><title>Prices</title><style>p {color: red}</style>
    <script>if (a < b) write("<p>code</p>")</script><!-- a comment -->
    <h1>Tea &amp; cake</h1><p>A <b>str</b>ong
       <i>green</i> tea, 10<sup>6</sup> leaves.<p><img alt="A teapot"><ul><li>One<li><p>Two</ul>
    <table><tr><th>Kind<th>Small<th>Large
    <tr><td><p>Green</p></td> <td></td><td>4</table><pre>a
      b</pre><![if mso]><![unknown]>The <![endif]><![CDATA[end]]>"""
    assert read("a.html", page)[0][1] == (
        "Prices\n\nTea & cake\n\nA strong green tea, 10^6 leaves.\n\nA teapot\n\n- One\n- Two\n\n"
        "| Kind | Small | Large |\n| Green | | 4 |\n\na\n      b\n\nThe end"
    )


def test_word_files_give_tables_changes_boxes_and_notes(read, tmp_path):
    def row(*cells):
        return "<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in cells) + "</w:tr>"

    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    raised = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>1</w:t></w:r>'
    body = (
        f"<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>{run('Pay ')}"
        f"<w:del><w:r><w:delText>five</w:delText></w:r></w:del><w:ins>{run('10')}</w:ins>"
        f"{raised}{raised}<w:hyperlink>{run(' here')}</w:hyperlink>"
        '<w:r><w:sym w:char="2713"/></w:r></w:p>'
        f"<w:tbl>{row('Kind', 'Price', 'Note')}{row('Tea', '3', '')}</w:tbl>"
        f"<w:sdt><w:sdtContent>{paragraph('In a field')}</w:sdtContent></w:sdt>"
        f"<w:p><w:r><mc:AlternateContent><mc:Choice>{box}</mc:Choice>"
        f"<mc:Fallback>{box}</mc:Fallback></mc:AlternateContent></w:r></w:p>"
        f"<w:p><w:pPr><w:numPr/></w:pPr>{run('Item')}</w:p>"
    )
    footnote = f"<w:footnote>{paragraph('A note')}</w:footnote>"
    write_docx(tmp_path / "a.docx", body, header=paragraph("Top"), footnotes=footnote)
    assert read("a.docx")[0][1] == (
        "Pay 10^11 here✓\n\n| Kind | Price | Note |\n| Tea | 3 | |\n\nIn a field\n\nBoxed\n\n"
        "- Item\n\nA note\n\nTop"
    )


def test_a_pdf_may_have_blank_pages_pictures_and_divided_words(read):
    pages = [page_of("The light-", "house stands"), "", PICTURE + page_of("on a rock.")]
    assert " ".join(read("a.pdf", pdf(*pages))[0][1].split()) == "The lighthouse stands on a rock."


@pytest.mark.parametrize(
    ("pages", "place"),
    [
        ([PICTURE, PICTURE], "every page"),
        ([page_of("Typed."), PICTURE, "", PICTURE + page_of("Page 4 of 4")], "pages 2, 4"),
        ([page_of("Typed."), "".join(f"{x} 9 5 5 re f " for x in range(0, 500, 10))], "page 2"),
    ],
)
def test_scanned_pages_are_named(read, pages, place):
    with pytest.raises(Unusable, match="OCR") as caught:
        read("a.pdf", pdf(*pages))
    assert caught.value.place == place


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n7,"Grüße, Köln"\n\nb,"Two\n""lines"""\n'),
        ("a.csv", '\ufeffText;ID\r\nGrüße, Köln;7\r\n"Two\n""lines""";b\r\n;\r\n'),
        ("a.tsv", 'id\ttext\n7\tGrüße, Köln\nb\t"Two\n""lines"""'),
        ("a.jsonl", JSON_LINES),
        ("a.ndjson.gz", gzip.compress(JSON_LINES.encode())),
        ("a.json", json.dumps(OBJECTS, indent=1)),
    ],
    ids=range(6),
)
def test_tables(read, name, content):
    assert read(name, content) == ROWS


def test_parquet(read, tmp_path):
    table = pyarrow.Table.from_pylist([{"id": name, "text": text} for name, text in ROWS])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read("a.parquet") == ROWS


def test_a_row_without_an_id_is_named_by_its_place(read):
    assert read("x, y/a.csv", "id,text\n0,one\n\n,two") == [
        ("0", "one"),
        ("x, y/a.csv, line 4", "two"),
    ]


def sentences(count, first=0):
    return " ".join(
        f"Keeper {number} climbs the stairs to light the lamp."
        for number in range(first, first + count)
    )


PIECES = [
    "word ",
    "x",
    "天气",
    "很好。",
    "End. ",
    "\n",
    "\r\n\r\n",
    "# Title\n",
    " ",
    "\u0301",
    "🦜",
]


@given(st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 900)), max_size=12))
def test_passages_are_bounded_slices_that_lose_nothing(repeats):
    rest = "".join(piece * count for piece, count in repeats)
    for passage in split_passages(rest):
        assert 0 < len(passage.encode()) <= MAX_BYTES and passage == passage.strip()
        assert rest.lstrip().startswith(passage)
        rest = rest.lstrip().removeprefix(passage)
    assert not rest.strip()


def test_paragraphs_stay_whole_and_keep_their_headings():
    sections = [f"## Part {n}\n\n{sentences(14 + n % 5 * 4, 100 * n)}" for n in range(30)]
    assert split_passages("\n\n\n".join(sections)) == sections


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (sentences(400), "lamp."),
        ("A heading\n\n" + textwrap.fill(sentences(400), 70), "lamp."),
        ("看守人每天晚上爬上楼梯去点灯。" * 400, "。"),
        ("| Green tea | 3 | in stock |\n" * 400, "stock |"),
    ],
    ids=["one line", "wrapped", "Chinese", "table"],
)
def test_long_paragraphs_are_cut_at_the_ends_of_sentences(text, end):
    passages = split_passages(text)
    assert all(passage.endswith(end) for passage in passages)
    assert min(len(passage.encode()) for passage in passages) >= 300


def test_splitting_text_without_sentences_takes_linear_work(monkeypatch):
    measured = []

    def size(text):
        measured.append(len(text))
        return len(text.encode())

    counting = splitting.TextSplitter.from_callback(size, (splitting.ENOUGH_BYTES, MAX_BYTES))
    monkeypatch.setattr(splitting, "_SPLITTER", counting)

    def work(length):
        measured.clear()
        split_passages("天" * length)
        return sum(measured)

    assert work(80_000) < 5 * work(20_000)
