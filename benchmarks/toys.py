"""The tests' tiny models, which read any text and leave most of the work to rank 0."""

import multiprocessing
import sys

from common import HERE, SCRATCH


def _save(folder, nudge):
    sys.path.insert(0, str(HERE.parent / "tests"))
    import tiny

    tiny.save(folder, tiny.build(nudge=nudge))


def toy_model(nudge):
    """It is made in another process, since torch's threads would not survive a later fork."""
    folder = SCRATCH / f"toy-{nudge}"
    if not (folder / "tokenizer.json").exists():
        process = multiprocessing.get_context("fork").Process(target=_save, args=(folder, nudge))
        process.start()
        process.join()
    return str(folder)


def toy_models():
    return [toy_model(1), toy_model(2)]
