"""Times the indexing, reopening and searching of documents: python benchmarks/indexing.py

Each measurement is a new process, so it includes the imports and has its own peak memory.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCABULARY = 2_000_000
WORDS_PER_SENTENCE, SENTENCES_PER_PASSAGE = 15, 9
PASSAGES_PER_FILE, FILES_PER_FOLDER = 5, 200
QUESTIONS, WORDS_PER_QUESTION = 200, 10
# The most frequent words are real ones, so that the search treats them as stop words.
FREQUENT = "the of and to in a is was that for it as on with by at from this be are"
LETTERS = "eeeeeetttttaaaaoooiiiinnnnsssrrrhhlldducmfpgwybvk"  # about as frequent as in English


def vocabulary(random):
    """Returns words by rank, with their cumulative probabilities. Rare words are longer."""
    ranks = np.arange(1, VOCABULARY + 1)
    lengths = (2 + 1.2 * np.log10(ranks) + random.integers(0, 3, VOCABULARY)).astype(int)
    letters = random.choice(np.frombuffer(LETTERS.encode(), np.uint8), lengths.sum())
    text, ends = letters.tobytes().decode(), lengths.cumsum().tolist()
    words = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    words[: len(FREQUENT.split())] = FREQUENT.split()
    # Real text follows Zipf's law for its first 10,000 words or so, and falls off faster after.
    weights = 1 / (ranks + 1.0) / (1 + ranks / 10_000) ** 0.7
    return np.array(words, dtype=object), weights.cumsum() / weights.sum()


def write_documents(folder, count, layouts):
    """Writes the same passages in each layout, and questions with the passages that they quote."""
    random = np.random.default_rng(0)
    words, cumulative = vocabulary(random)
    questions, shape = [], (PASSAGES_PER_FILE, SENTENCES_PER_PASSAGE, WORDS_PER_SENTENCE)
    file_count = count // PASSAGES_PER_FILE
    with (folder / "table.jsonl").open("w") as table:
        for number in range(file_count):
            drawn = words[cumulative.searchsorted(random.random(shape))]
            texts = [" ".join(" ".join(s).capitalize() + "." for s in p) for p in drawn.tolist()]
            if "table" in layouts:
                for index, text in enumerate(texts):
                    table.write(json.dumps({"id": f"{number}/{index}", "text": text}) + "\n")
            if "folder" in layouts:
                path = folder / "folder" / str(number // FILES_PER_FOLDER) / f"{number}.txt"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("\n\n".join(texts))
            if number % max(1, file_count // QUESTIONS) == 0:
                asked = random.choice(drawn[0].ravel(), WORDS_PER_QUESTION, replace=False)
                questions.append((" ".join(asked), texts[0]))
    (folder / "questions.json").write_text(json.dumps(questions))


def measure(path, started_at):
    from specfed_mpi.documents.corpus import open_corpus

    line_times = [started_at]
    corpus = open_corpus(str(path), on_progress=lambda line: line_times.append(time.time()))
    line_times.append(time.time())
    cpu_seconds, searches, found = time.process_time(), [], 0
    for question, text in json.loads((path.parent / "questions.json").read_text()):
        began = time.process_time()
        found += corpus.search(question).text == text
        searches.append(1000 * (time.process_time() - began))
    # Unlike getrusage's peak, this one does not count the memory of the parent process.
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(
        f"{corpus.passage_count:,} passages in {corpus.file_count:,} files, "
        f"{line_times[-1] - started_at:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"peak {peak_kib * 1024 / 1e9:.2f} GB, "
        f"longest silence {np.diff(line_times).max():.1f} s; "
        f"a search takes {statistics.median(searches):.1f} ms (at most {max(searches):.1f}), "
        f"and {found} of {len(searches)} find their passage"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=100_000)
    layouts = ["table", "folder"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--folder", type=Path, help="keeps the documents, for the next run")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(Path(options.measure[0]), float(options.measure[1]))
    with tempfile.TemporaryDirectory() as scratch:
        name = "-".join([str(options.passages), *options.layouts])
        folder = (options.folder or Path(scratch)) / name
        if not (folder / "questions.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_documents(folder, options.passages, options.layouts)
        for layout in options.layouts:
            path = folder / ("table.jsonl" if layout == "table" else "folder")
            cache = Path(scratch, f"cache-{layout}")
            for step in ("indexed", "opened again"):
                print(f"{layout}, {step}: ", end="", flush=True)
                command = [sys.executable, __file__, "--measure", str(path), str(time.time())]
                subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, check=True)
            size = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
            print(f"{layout}, cache: {size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
