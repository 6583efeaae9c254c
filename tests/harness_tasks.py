"""Task files for lm-evaluation-harness, one for each kind of request."""

import json

from tiny import TEXT

WORDS = TEXT.split()


def write(folder):
    rows = [
        {
            "question": " ".join(WORDS[n : n + 3]),
            "choices": [WORDS[n + 3], f"{WORDS[n]} {WORDS[n + 5]}", "Grüße"],
            "label": n % 3,
            "long": f"{n} {TEXT} xyz" * (1 + 4 * n),
        }
        for n in range(4)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    tasks = {
        "pick": {
            "output_type": "multiple_choice",
            "doc_to_text": "{{question}}\n",
            "num_fewshot": 1,
        }
        | {
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        "tail": {"output_type": "loglikelihood", "doc_to_text": "long", "doc_to_target": " the fox"}
        | {"metric_list": [{"metric": "acc"}]},
        "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"}
        | {"metric_list": [{"metric": "bits_per_byte"}]},
        "write": {
            "output_type": "generate_until",
            "doc_to_text": "{{long}} ",
            "doc_to_target": "question",
        }
        | {"generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False}}
        | {"metric_list": [{"metric": "exact_match", "aggregation": "mean"}]},
    }
    for name, task in tasks.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))
    return [str(folder / f"{name}.yaml") for name in tasks]
