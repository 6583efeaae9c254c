"""Is an ensemble better than its members? python benchmarks/members.py DATA OUT [SET]"""

import json
import random
import sys
from pathlib import Path

import pandas as pd
from common import MEDIUM, SMALL

from specfed_mpi import Ensemble, report

BASE = "HuggingFaceTB/SmolLM2-360M"
SETS = {"one": [BASE, MEDIUM, SMALL], "three": [BASE, "EleutherAI/pythia-160m", "gpt2"]}  # families
RULES = {
    "equal mean": {},
    "equal product": {"combine": "product"},
    "contrast": {"combine": "product", "weights": [1.25, 0, -0.25]},
}
SHOTS = (
    "German: Die Preise stiegen im vergangenen Jahr um drei Prozent.\n"
    "English: Prices rose by three percent last year.\n\n"
    "German: Sie sagte, dass die neue Brücke im Frühjahr eröffnet werde.\n"
    "English: She said that the new bridge would open in spring.\n\n"
)


def fitted(ensemble, items, out, **options):
    ensemble.score(items, out=out, **options)
    weights = report.weights_table([report.load_run(out)])["fitted"].iloc[0].split()[1:]
    print(out.name, *weights)
    return {"fitted mean": {"weights": weights}}


def show(table, best):
    """Each row's figure, and its paired difference from the best member's."""
    with pd.option_context("display.width", 200, "display.max_columns", 20, "display.precision", 4):
        print(f"Against {best}:", table.drop(columns="signature", errors="ignore"), sep="\n")


def labelled(out, names):
    runs = [report.load_run(out / name) for name in names]
    for run in runs:
        run.is_member = True  # each is one row, since the members have runs of their own
    return runs


def main(data, out, name="one"):
    """On bytes, which take twice the rows, it uses a third of the texts and no contrast."""
    workers, (data, out), step = SETS[name], map(Path, (data, out)), 1 if name == "one" else 3
    chosen = {key: rule for key, rule in RULES.items() if step == 1 or key != "contrast"}
    draw = random.Random(0)
    sides = ((data / f"newstest2014.{side}").read_text().splitlines() for side in ("de", "en"))
    pairs = draw.sample(list(zip(*sides, strict=True)), 400)
    maths = draw.sample((data / "gsm8k_test.jsonl").read_text().splitlines(), 60)
    texts = [de for de, _ in pairs[:60]] + [en for _, en in pairs[60:120]]
    texts += [json.loads(line)["answer"] for line in maths]
    rows = [{"prompt": de, "english": en} for de, en in pairs[200:]]
    task = {"template": SHOTS + "German: {prompt}\nEnglish: ", "reference_field": "english"}
    alone = {
        Path(name).name: {"weights": [int(name == other) for other in workers]} for name in workers
    }
    with Ensemble(workers=workers, chat="off") as ensemble:
        rules = alone | chosen | fitted(ensemble, texts[:: 2 * step], out / "fit-text")
        for name, rule in rules.items():
            ensemble.score(texts[1 :: 2 * step], out=out / "text" / name, **rule)
        rules = alone | chosen | fitted(ensemble, rows[:40:step], out / "fit-task", **task)
        greedy = {"temperature": 0, "min_p": 0.1, "stop": "\n", "max_new_tokens": 80, "seed": 0}
        for name, rule in rules.items():
            ensemble.generate(rows[100::step], out=out / "task" / name, **task, **greedy, **rule)
    for kind, table_of, column, sign in [
        ("text", report.likelihood_table, "bits/byte", -1),
        ("task", lambda runs: report.quality_table(runs, ["chrf"]), "score", 1),
    ]:
        best = (sign * table_of(labelled(out / kind, alone))[column]).idxmax()
        show(table_of(labelled(out / kind, dict.fromkeys([best, *rules]))), best)


if __name__ == "__main__":
    main(*sys.argv[1:])
