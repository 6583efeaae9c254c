"""The recipes run as they are written, on tiny models, and every link leads somewhere."""

import json
import re
import runpy
import shlex

import driver
import pytest
import tiny
from mpi_jobs import ROOT, LocalRanks

from specfed_mpi.transport.local import LocalLink
from specfed_mpi.worker.host import WorkerHost

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REQUEST = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
FILES = {
    "maths.jsonl": {"question": "1 + 2?", "answer": "#### 3"},
    "quiz.jsonl": {"question": "Sky?", "choices": ["blue", "red"], "answer": "A"},
    "batch.jsonl": {"custom_id": "a", "url": "/v1/chat/completions", "body": REQUEST},
    "reading.jsonl": {"question": "Who?", "context": "A fox."},
}
EXAMPLES = [{"prompt": f"{n} + {n}?", "answer": f"{2 * n}"} for n in range(30)]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_python_snippets(zoo, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ranks = lambda given: LocalRanks(given | {"workers": zoo.workers})  # noqa: E731
    monkeypatch.setattr("specfed_mpi.library.spawned.SpawnedRanks", ranks)
    names = {}
    for snippet in snippets(page, "python"):
        exec(re.sub(r"HuggingFaceTB/[\w.-]+", zoo.draft, snippet), names)
        assert capsys.readouterr().out or "print" not in snippet
    assert "ensemble" in names


@pytest.mark.parametrize("number", range(len(snippets("docs/recipes.md", "sh"))))
def test_shell_snippets(zoo, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, row in FILES.items():
        (tmp_path / name).write_text(json.dumps(row))
    (tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    snippet = snippets("docs/recipes.md", "sh")[number].replace("\\\n", "")
    for seed, name in enumerate(dict.fromkeys(re.findall(r"adapters/\w+", snippet))):
        tiny.save_lora(tmp_path / name, zoo.draft, seed)
    for line in re.sub(r"(HuggingFaceTB|EleutherAI)/\S+|gpt2", zoo.draft, snippet).splitlines():
        words = shlex.split(line)
        if words[0] == "python":
            monkeypatch.setattr("sys.argv", words[2:])
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(
                    ROOT / words[2].replace(".", "/") / "__main__.py", run_name="__main__"
                )
            continue
        short = [] if {"--choices-field", "--score"} & set(words) else ["--max-new-tokens", "8"]
        workers = zoo.workers
        if "--documents" in words:  # The passages need a longer context.
            workers = [tiny.save(tmp_path / "long", tiny.build(max_position_embeddings=2048))] * 2
        if "--uplink-k" in words:  # The tiny models have 300 tokens, and no default draft.
            short += ["--uplink-k", "32", "--draft", zoo.draft]
        arguments = ["--workers", *workers, *words[6:], *short]
        outcome = driver.run(arguments, LocalLink(int(words[2]), WorkerHost))
        assert outcome["code"] == 0 and "Not run" not in outcome["output"], outcome["output"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
