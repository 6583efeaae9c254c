"""Does a router find the right specialist?

python benchmarks/router.py train DATA ADAPTERS TASK   # once for each task
python benchmarks/router.py study DATA ADAPTERS OUT
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import SMALL, check_output

from specfed_mpi import Ensemble, report
from specfed_mpi.report.intervals import compared
from specfed_mpi.report.scored import BITS_PER_BYTE, fit_weights, scored_tokens
from specfed_mpi.router import read_router

TASKS = ["translation", "maths", "reading"]
# Each task's rows are dealt in this order: for the test, for the router, and for the adapter.
# The test takes every second one of its rows, which spreads its questions over more paragraphs.
TEST_ROWS, ROUTER_ROWS = 60, 30
STEPS, BATCH_SIZE, LEARNING_RATE, RANK = 45, 2, 2e-3, 8
# Adapting only the last 8 of the model's 30 layers saves most of the backward pass.
MODULES = r".*\.layers\.2[2-9]\..*_proj"
LONGEST_ROW = 700  # characters


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def groups_of(data, task):
    """Returns lists of (prompt, answer). Questions on one paragraph form one list."""
    if task == "translation":
        sides = ((data / f"newstest2014.{side}").read_text().splitlines() for side in ("en", "de"))
        return [[(f"Translate to German: {en}", de)] for en, de in zip(*sides, strict=True)]
    if task == "maths":
        return [[(row["question"], row["answer"])] for row in json_lines(data / "gsm8k_test.jsonl")]
    return [
        [(f"{row['text']}\n{one['question']}", one["answer"]) for one in row["questions"]]
        for row in json_lines(data / "xquad_en.jsonl")
    ]


def split(data, task):
    """Returns the test's, the router's and the adapter's rows, which share no paragraph."""
    groups = groups_of(Path(data), task)
    random.Random(0).shuffle(groups)
    parts = [], [], []
    for group in groups:
        part = parts[(len(parts[0]) >= TEST_ROWS) + (len(parts[1]) >= ROUTER_ROWS)]
        part += [{"prompt": prompt, "answer": answer, "task": task} for prompt, answer in group]
    short = [row for row in parts[2] if len(row["prompt"] + row["answer"]) <= LONGEST_ROW]
    return parts[0][:TEST_ROWS:2], parts[1][:ROUTER_ROWS], short


def train(data, adapters, task):
    """Trains a LoRA on the answers' tokens."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    torch.set_num_threads(1)
    # AutoTokenizer would drop the step of this model's tokenizer.json that splits digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMALL)
    base = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=MODULES)
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    rows, draw = split(data, task)[2], random.Random(0)
    for step in range(STEPS):
        for row in draw.sample(rows, BATCH_SIZE):  # One row at a time needs no padding.
            turns = [{"role": "user", "content": row["prompt"]}]
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            prompt, answer = tokenizer([text, row["answer"] + tokenizer.eos_token])["input_ids"]
            with torch.autocast("cpu", torch.bfloat16):
                states = base.model(torch.tensor([prompt + answer[:-1]])).last_hidden_state
                logits = base.lm_head(states[0, -len(answer) :])
            loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor(answer))
            loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.3f}, {time.process_time():.0f} s of CPU", flush=True)
    model.save_pretrained(Path(adapters, task))


def show(title, totals):
    """`totals` holds (nats, bytes) by rule and prompt. Differences are from the first rule."""
    rows = {label: alone | paired for label, alone, paired in compared(BITS_PER_BYTE, totals)}
    table = pd.DataFrame.from_dict(rows, orient="index").rename(columns={"score": "bits/byte"})
    print(f"\n{title}\n{report.readable(table).to_string()}")


def study(data, adapters, out):
    """Fits with the product's commands, and judges on prompts that nothing was fitted on."""
    workers, out = [str(Path(adapters, task)) for task in TASKS], Path(out)
    parts = [split(data, task) for task in TASKS]
    test, fit = ([row for part in parts for row in part[number]] for number in (0, 1))
    with Ensemble(workers=workers, device="cpu", dtype="bfloat16") as ensemble:
        ensemble.score(fit, reference_field="answer", out=out / "fit")
        ensemble.score(test, reference_field="answer", out=out / "test")
    command = ["-m", "specfed_mpi.router", out / "fit", "--out", out / "router.json"]
    print(check_output([sys.executable, *map(str, command)]))
    router = read_router(out / "router.json", workers)
    routed = [router.weights(row["prompt"]) for row in test]
    # Every rule mixes the workers' stored log-probabilities, as the product does when it scores.
    fit_tokens, scored = (scored_tokens(report.load_run(out / name)) for name in ("fit", "test"))
    tasks, alone = np.array([TASKS.index(row["task"]) for row in test]), np.eye(len(TASKS))
    rules = {
        "router": routed,
        "by the true task": alone[tasks],
        "fitted weights": fit_weights(fit_tokens.worker_logprobs),
        "equal weights": alone.mean(0),
        **{f"{task} adapter": weights for task, weights in zip(TASKS, alone, strict=True)},
    }
    nats = {
        name: scored.nats_under(np.broadcast_to(weights, (len(test), len(TASKS))))
        for name, weights in rules.items()
    }
    totals = {name: np.c_[values, scored.byte_counts] for name, values in nats.items()}
    for title, is_kept in [("mixed", tasks >= 0), *((t, tasks == n) for n, t in enumerate(TASKS))]:
        show(title, {name: dict(enumerate(table[is_kept])) for name, table in totals.items()})
    print(f"\nFitted weights: {rules['fitted weights'].round(2)}")
    print(f"The task's adapter is the heaviest for {np.mean(np.argmax(routed, 1) == tasks):.1%}.")
    print(f"Workers with a weight, per prompt: {np.count_nonzero(routed, axis=1).mean():.2f}")


if __name__ == "__main__":
    {"train": train, "study": study}[sys.argv[1]](*sys.argv[2:])
