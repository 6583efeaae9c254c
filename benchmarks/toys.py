"""Two of the tests' tiny models, which read any text and leave most of the work to rank 0."""

import sys

from common import HERE, SCRATCH


def toy_models():
    folders = [SCRATCH / f"toy-{number}" for number in (1, 2)]
    if not all((folder / "tokenizer.json").exists() for folder in folders):
        sys.path.insert(0, str(HERE.parent / "tests"))
        import tiny

        for number, folder in enumerate(folders, 1):
            tiny.save(folder, tiny.build(nudge=number))
    return list(map(str, folders))
