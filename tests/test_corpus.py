"""Searching documents, the errors that name them, their cache and their version."""

import json
import logging
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import traceback
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bm25s
import pytest
from document_files import PICTURE, page_of, paragraph, pdf, write_docx, write_files
from mpi_jobs import ROOT

from specfed_mpi.documents import listing, passages, progress
from specfed_mpi.documents.corpus import Passage, open_corpus
from specfed_mpi.documents.keywords import KeywordSearch
from specfed_mpi.documents.terms import Analyzer, words_of
from specfed_mpi.errors import InputError

FILES = {
    "bees.md": "Bees were swarming around the hives in May.",
    "war.txt": "The war ended in autumn.",
    "term.txt": "The term ended.",
    "de/häuser.txt": "Die alten Häuser an der Straße wurden verkauft.",
    "de/zug.html": "<p>Der Zug nach Köln fährt um acht Uhr ab.</p>",
    "zh/capital.txt": "北京是中国的首都。人口超过2000万。",
    "zh/tea.txt": "龙井茶产于杭州。国中有很多人爱喝。",
    "lamp.pdf": pdf(page_of("The keeper lights the lamp at dusk.")),
    "faq.csv": "id,text\nrefund,Refunds take nine days.\npost,Parcels leave on Mondays.\n",
}
SECRET = "xylophone"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "SETTLING_NANOSECONDS", 0)
    return tmp_path / "cache" / "specfed_mpi" / "documents"


@pytest.fixture
def folder(tmp_path):
    return Path(write_files(tmp_path / "documents", FILES))


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def entries(cache):
    return sorted(cache.glob("indexes/*/*-*"))


def test_search_needs_no_language_setting(folder):
    corpus = open_corpus(str(folder))
    expected = {
        "When does a bee swarm?": "bees.md",
        "When did the war end?": "war.txt",
        "Was geschah mit dem Haus?": "de/häuser.txt",
        "STRASSE": "de/häuser.txt",
        unicodedata.normalize("NFD", "Köln"): "de/zug.html",
        "Koeln": "de/zug.html",
        "Verkaufspreis": "de/häuser.txt",
        "中国在哪里": "zh/capital.txt",
        "哪里产茶": "zh/tea.txt",
        "2000": "zh/capital.txt",
        "Who lit the lamps?": "lamp.pdf",
        "Where were they?": "bees.md",
    }
    assert {question: corpus.search(question).name for question in expected} == expected
    assert corpus.search("a refund") == Passage("refund", "Refunds take nine days.")
    assert [corpus.search(question) for question in ("zebra", "", "?!", "猫")] == [None] * 4
    assert (corpus.file_count, corpus.passage_count) == (9, 10)


def test_the_index_has_the_scores_of_plain_bm25s(tmp_path, cache):
    draw = random.Random(0)
    words = ["the", "lamps", "lamp", "lampshade", "Häuser", "北京人", *map(str, range(30))]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 90))) for _ in range(40)]
    open_corpus(write_files(tmp_path / "documents", {"a.csv": "\n".join(["text", *texts])}))
    ours = bm25s.BM25.load(next(cache.rglob("params.index.json")).parent)
    terms_of, plain = Analyzer().terms_of, bm25s.BM25()
    terms = [[term for word in words_of(text) for term in terms_of(word)] for text in texts]
    plain.index(terms, show_progress=False)
    for term in set().union(*terms):
        assert ours.get_scores([term]) == pytest.approx(plain.get_scores([term]), rel=1e-5)


def test_ties_go_to_the_first_name_whatever_the_order_of_writing(tmp_path):
    for order in ("cab", "bca"):
        path = write_files(tmp_path / order, {f"{name}.txt": "The same." for name in order})
        assert open_corpus(path).search("same").name == "a.txt"


def test_one_file_is_a_corpus_even_without_words(folder):
    assert open_corpus(str(folder / "de/zug.html")).search("Zug").name == "zug.html"
    (folder / "marks.txt").write_text("* * *")
    assert open_corpus(str(folder / "marks.txt")).search("* anything") is None


def test_hidden_files_are_left_out_and_loops_end(folder, tmp_path):
    hidden = [".DS_Store", ".git/a.txt", "~$report.docx", "de/.~lock.a.docx#", "Thumbs.db"]
    write_files(folder, dict.fromkeys(hidden, "zebra"))
    write_files(tmp_path, {"neighbour/a.txt": "zebra", "linked/a.txt": "walrus"})
    for link, target in {"de/up": "..", "out": "..", "more": "../linked"}.items():
        (folder / link).symlink_to(target)
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("espresso")
    corpus = open_corpus(str(folder))
    assert corpus.file_count == len(FILES) + 2 and corpus.search("zebra") is None
    assert corpus.search("walrus").name == "more/a.txt"
    assert corpus.search("espresso").name == "caf\\xe9.txt"


def test_one_error_names_every_bad_file_and_quotes_none(folder, capfd, caplog, monkeypatch):
    row = json.dumps({"text": SECRET})
    bad = {
        "empty.txt": (" \n", "no text", ""),
        "code.html": (f"<script>{SECRET}</script>", "no text", ""),
        "header.csv": (f"text,{SECRET}\n", "no text", ""),
        "latin.txt": (f"{SECRET} é".encode("cp1252"), "--encoding", ""),
        "wide.md": (SECRET.encode("utf-16-le"), "NUL", ""),
        "padded.csv": (f"text\n{SECRET}\0", "NUL", ", line 2"),
        "latin.csv": (f"text\n{SECRET} é".encode("cp1252"), "--encoding", ""),
        "charset.html": (f"<meta charset={SECRET}>a", "declares", ""),
        "sheet.xlsx": (SECRET, "unknown kind", ""),
        "scan.pdf": (pdf(page_of(SECRET), PICTURE), "OCR", ", page 2"),
        "broken.pdf": (f"%PDF-1.4 {SECRET}", "damaged", ""),
        "broken.docx": (SECRET, "damaged", ""),
        "broken.parquet": (SECRET, "damaged", ""),
        "broken.csv.gz": (SECRET, "damaged", ""),
        "columns.csv": (f"{SECRET},b\n1,2", "no column `text`", ", line 2"),
        "twice.csv": (f"{SECRET},{SECRET}\n1,2", "twice", ", line 1"),
        "cases.csv": (f"text,Text\n{SECRET},2", "twice", ", line 2"),
        "cells.csv": (f"text,{SECRET}\na,b,{SECRET}", "more cells", ", line 2"),
        "quote.csv": (f'text\n"{SECRET}', "quotation", ", line 2"),
        "blank.csv": (f"id,text\n1,{SECRET}\n2,\n3,", "is empty", ", line 3, line 4"),
        "swapped.csv": (f"id,text\n{SECRET * 99},1", "Shorten", ", line 2"),
        "cut.jsonl": (f"{row}\n{row[:-1]}", "JSON", ", line 2"),
        "nested.jsonl": (json.dumps({"text": [SECRET]}), "plain text", ", line 1"),
        "half.jsonl": (json.dumps({"text": SECRET + "\ud800"}), "surrogate", ""),
        "object.json": (row, "JSON array", ""),
    }
    write_files(folder, {name: case[0] for name, case in bad.items()})
    write_docx(folder / "xml.docx", f"<{SECRET}>")
    (folder / "dangling.txt").symlink_to("nowhere")
    (folder / "circle.txt").symlink_to("circle.txt")
    os.mkfifo(folder / "pipe.txt")
    advice_by_line = {name + place: advice for name, (_, advice, place) in bad.items()}
    advice_by_line |= {"xml.docx": "damaged", "pipe.txt": "pipe"}
    advice_by_line |= dict.fromkeys(["dangling.txt", "circle.txt"], "link")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.DEBUG)
    lines = []
    with warnings.catch_warnings(record=True) as warned, pytest.raises(InputError) as caught:
        warnings.simplefilter("always")
        open_corpus(str(folder), on_progress=lines.append)
    listed, advice = {}, None
    for line in str(caught.value).splitlines()[1:]:
        if line.startswith("    "):
            listed[line.strip()] = advice
        else:
            advice = line
    assert listed.keys() == advice_by_line.keys()
    assert [line for line, advice in advice_by_line.items() if advice not in listed[line]] == []
    assert caught.value.__context__ is None and lines
    said = [*traceback.format_exception(caught.value), *lines, *capfd.readouterr(), caplog.text]
    assert SECRET[:2] not in "".join(said + [str(w.message) for w in warned]).replace(
        str(folder), ""
    )


def test_good_files_are_not_quoted_either(tmp_path, capfd, caplog, monkeypatch):
    files = {
        "a.txt": f"{SECRET} " * 500,
        "a.html": f"<{SECRET}><![{SECRET}]>{SECRET}",
        "a.pdf": pdf(f"{SECRET} {page_of(SECRET)}"),
        "a.csv": f"text\n{SECRET}",
    }
    path = write_files(tmp_path / "documents", files)
    write_docx(Path(path, "a.docx"), paragraph(SECRET))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.DEBUG)
    lines = []
    corpus = open_corpus(path, on_progress=lines.append)
    assert SECRET in corpus.search(SECRET).text and corpus.file_count == 5
    assert {line.split()[0] for line in lines} == {"Checked", "Read", "Found", "Saving"}
    assert capfd.readouterr() == ("", "") and SECRET not in "".join(lines) + caplog.text


def test_progress_lines_are_seconds_apart(monkeypatch):
    clock, lines = iter(range(100)), []
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock, 100))
    assert list(progress.ProgressLines(lines.append).over("abcdefg", "{} of {}")) == list("abcdefg")
    assert lines == ["2 of 7", "5 of 7"]


def test_bad_paths_and_settings(folder, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    for path, options, message in [
        (tmp_path / "missing", {}, "do not exist"),
        (tmp_path / "empty", {}, "holds no documents"),
        (tmp_path, {}, "contain the folder for their index"),
        (folder, {"encoding": "utf-9"}, "utf-9"),
    ]:
        with pytest.raises(InputError, match=message):
            open_corpus(str(path), **options)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"Cannot keep .* Set XDG_CACHE_HOME"):
        open_corpus(str(folder))


def test_only_changed_files_are_read_again(folder, cache, monkeypatch):
    first = open_corpus(str(folder))
    old_entries = entries(cache)
    hashed, read = spy(monkeypatch, listing, "digest_of"), spy(monkeypatch, passages, "read_texts")
    built = spy(monkeypatch, KeywordSearch, "build")
    assert open_corpus(str(folder)).version == first.version
    assert hashed == read == built == []

    status = (folder / "war.txt").stat()
    write_files(folder, {"war.txt": "The war ended in spring.", "new.txt": "A walrus."})
    os.utime(folder / "war.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (folder / "war.txt").stat().st_size == status.st_size
    (folder / "bees.md").unlink()
    (folder / "lamp.pdf").touch()
    second = open_corpus(str(folder))
    assert [call[0] for call in read] == ["new.txt", "war.txt"]
    assert second.search("spring").name == "war.txt" and second.search("hives") is None
    assert second.search("dusk") == first.search("dusk") and first.search("hives")
    assert second.changes_since(first.version) == (
        "The documents have changed: new.txt was added; bees.md was removed; war.txt was changed."
    )
    assert len(entries(cache)) == 2 and not {*entries(cache)} & {*old_entries}


def test_a_file_that_was_just_written_is_not_trusted_by_its_times(folder, monkeypatch):
    monkeypatch.setattr(listing, "SETTLING_NANOSECONDS", 3600 * 10**9)
    open_corpus(str(folder))
    hashed = spy(monkeypatch, listing, "digest_of")
    open_corpus(str(folder))
    assert len(hashed) == len(FILES)


def test_a_repair_reads_only_the_repaired_file(folder, monkeypatch):
    (folder / "new.txt").touch()
    for _ in range(2):
        with pytest.raises(InputError, match=r"new\.txt"):
            open_corpus(str(folder))
    (folder / "new.txt").write_text("A walrus.")
    read = spy(monkeypatch, passages, "read_texts")
    assert open_corpus(str(folder)).file_count == len(FILES) + 1 and len(read) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(folder, monkeypatch):
    def edit(line):
        if line.startswith("Read"):
            (folder / "war.txt").write_text("Peace.")

    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with pytest.raises(InputError, match=r"Changed while .*\n +war\.txt"):
        open_corpus(str(folder), on_progress=edit)
    (folder / "war.txt").write_text(FILES["war.txt"])
    assert open_corpus(str(folder)).search("war").text == FILES["war.txt"]


def test_the_version_follows_names_contents_method_and_secret(folder, tmp_path, monkeypatch):
    version = open_corpus(str(folder)).version
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert open_corpus(str(copy.rename(tmp_path / "moved"))).version == version

    one = str(folder / "war.txt")
    change = open_corpus(one, encoding="cp1252").changes_since(open_corpus(one).version)
    assert "the encoding" in change and "war.txt" not in change
    assert open_corpus(one, encoding="UTF8").version == open_corpus(one).version

    (folder / "war.txt").rename(folder / "0.txt")
    write_files(folder, {f"{number}.txt": "More." for number in range(1, 8)})
    corpus = open_corpus(str(folder))
    assert corpus.changes_since(version).endswith(
        ": 0.txt, 1.txt, 2.txt, 3.txt, 4.txt and 3 more were added; war.txt was removed."
    )
    assert "not changed" in corpus.changes_since(corpus.version)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    elsewhere = open_corpus(str(folder))
    assert elsewhere.version != corpus.version
    for unknown in (corpus.version, "../secret", "", "a" * 999):
        assert "does not have the cache" in elsewhere.changes_since(unknown)


def test_the_cache_is_private_and_outside_the_documents(folder, cache):
    before = sorted(folder.rglob("*"))
    open_corpus(str(folder))
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in [cache, *cache.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("damage", ["remove", "empty", "flip"])
def test_any_damaged_file_of_the_cache_is_rebuilt(folder, cache, damage):
    def results(corpus):
        return [corpus.search(word) for word in ("dusk", "Haus", "茶", "parcel")], corpus.version

    expected = results(open_corpus(str(folder)))
    paths = [p for p in cache.rglob("*") if p.is_file() and p.name not in ("lock", "secret")]
    assert len(paths) > 8
    for path in paths:
        content = bytearray(path.read_bytes())
        content[-5] ^= 1
        path.unlink() if damage == "remove" else path.write_bytes(content * (damage == "flip"))
        assert results(open_corpus(str(folder))) == expected
        assert path.stat().st_size and path.read_bytes() != content


def test_a_damaged_secret_gives_a_new_version(folder, cache):
    version = open_corpus(str(folder)).version
    (cache / "secret").write_text("")
    assert "does not have the cache" in open_corpus(str(folder)).changes_since(version)
    assert len(entries(cache)) == 2


def test_openers_wait_for_one_another_and_outlive_a_killed_one(tmp_path, monkeypatch):
    """The other process stops with its index half written, and says which libraries it loaded."""
    path = write_files(tmp_path / "documents", {"a.txt": "A walrus."})
    program = f"""
import sys
from specfed_mpi.documents import corpus, keywords
def build(self, passages, earlier, entry, progress):
    (entry / "params.index.json").write_text("{{")
    print(*{{"docx", "pypdfium2", "pyarrow", "torch"}} & sys.modules.keys(), flush=True)
    sys.stdin.read()
keywords.KeywordSearch.build = build
corpus.open_corpus({path!r})
"""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    built = spy(monkeypatch, KeywordSearch, "build")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as other:
        assert other.stdout.readline() == b"\n"

        def kill_once_waiting(line):
            if line.startswith("Waiting"):
                other.kill()

        with ThreadPoolExecutor(4) as pool:
            corpora = list(
                pool.map(lambda _: open_corpus(path, on_progress=kill_once_waiting), range(4))
            )
        assert other.wait() == -signal.SIGKILL
    assert len(built) == 1 and len({corpus.version for corpus in corpora}) == 1
    assert {corpus.search("walrus") for corpus in corpora} == {("a.txt", "A walrus.")}
