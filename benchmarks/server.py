"""The OpenAI server, through OpenAI's client: python benchmarks/server.py DATA [CASE …]"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
from common import MEDIUM, MPIRUN, SMALL, new_out, run_ours, speed_of
from toys import toy_models

from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.metrics import read_table

SMALL_PAIR = ["--workers", SMALL, MEDIUM]
NO_END = {"1": -100, "2": -100}  # These are the end tokens of SmolLM2 and of the toys.


@contextmanager
def serving(flags, has_launcher):
    """Yields the server's process and its address."""
    launcher = [MPIRUN, "-n", "3"] if has_launcher else []
    command = [*launcher, sys.executable, "-m", "specfed_mpi.serve", "--port", "0", *flags]
    process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    try:
        yield process, next(line for line in process.stdout if "Serving" in line).split()[-1]
    finally:
        process.terminate()
        process.wait()


def connected(url):
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=600)


def body_of(prompt, **options):
    return {"model": "ensemble", "messages": [{"role": "user", "content": prompt}], **options}


async def _stream_all(url, bodies):
    """Returns the texts, and the tokens a second."""

    async def ask(body):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = [c async for c in await client.chat.completions.create(**body, **options)]
        return "".join(c.choices[0].delta.content or "" for c in chunks), last.usage

    async with connected(url) as client:
        await client.models.list()  # The client's first call imports a lot.
        began = time.perf_counter()
        texts, usages = zip(*await asyncio.gather(*map(ask, bodies)), strict=True)
        seconds = time.perf_counter() - began
    return list(texts), sum(usage.completion_tokens for usage in usages) / seconds


def clients(lines, repeats=2):
    """32 streams at once and a job take turns. Each starts afresh, with empty caches."""
    flags, ratios = [*SMALL_PAIR, "--draft", SMALL], []
    for repeat in range(repeats):
        prompts = (f"Translate to German: {line}" for line in lines[repeat::90][:32])
        bodies = [body_of(prompt, seed=n, max_tokens=48) for n, prompt in enumerate(prompts)]
        with serving(flags, has_launcher=True) as (_, url):
            texts, speed = asyncio.run(_stream_all(url, bodies))
        (file := new_out() / "rows.json").write_text(json.dumps([{"body": b} for b in bodies]))
        out = run_ours([*flags, "--prompts", str(file)])
        pairs = zip(texts, read_generations(out), strict=True)
        ratios.append(speed / speed_of(out))
        print(
            f"32 clients {speed:.1f} tokens/s, the job {speed_of(out):.1f}; "
            f"{sum(text == row['text'] for text, row in pairs)} texts are the same",
            flush=True,
        )
    print(f"{statistics.median(ratios):.2f} of the job ({min(ratios):.2f} to {max(ratios):.2f})")


async def _first_token_seconds(url, prompts, tokens):
    seconds = []
    async with connected(url) as client:
        await client.models.list()
        for prompt in prompts:
            await asyncio.sleep(0.2)
            body = body_of(prompt, max_tokens=tokens, logit_bias=NO_END, stream=True)
            began = time.perf_counter()
            chunks = await client.chat.completions.create(**body)
            times = [time.perf_counter() async for c in chunks if c.choices[0].delta.content]
            seconds.append(times[0] - began)
    return seconds


def _first_pass_seconds(out, tokens):
    """Gives, for each request, the workers' time in the rounds up to its first token."""
    rounds, seconds, done = read_table(out, "rounds"), Counter(), 0
    for waited, committed in zip(rounds["wait_seconds"], rounds["committed_tokens"], strict=True):
        if done % tokens == 0:
            seconds[done // tokens] += waited
        done += int(committed)
    return list(seconds.values())


def first_token(lines):
    """There is no draft model, so that the workers' passes are the only ones."""
    prompts, tokens = [f"Translate to German: {line[:60]}" for line in lines[:16]], 3
    for has_launcher in (False, True):
        out = new_out()
        with serving([*SMALL_PAIR, "--out", str(out)], has_launcher) as (_, url):
            totals = asyncio.run(_first_token_seconds(url, prompts, tokens))
        passes = _first_pass_seconds(out, tokens)
        first, *later = (1e3 * (total - part) for total, part in zip(totals, passes, strict=False))
        print(
            f"{'Under mpirun' if has_launcher else 'On its own'}: passes of "
            f"{1e3 * statistics.median(passes):.0f} ms, and {statistics.median(later):.1f} ms more "
            f"({min(later):.1f} to {max(later):.1f}); {first:.0f} ms more for the first request",
            flush=True,
        )


def _mixed_request(number, lines):
    draw = random.Random(number)
    schema = {"enum": [number, draw.choice(lines)[:8]]}  # No schema comes twice.
    extras = [{}, {}, {"n": 2}, {"logprobs": True, "top_logprobs": 3}, {"stop": ["e", "th"]}]
    extras.append({"extra_body": {"json_schema": schema}})
    options = {"max_tokens": draw.randint(1, 24), "stream": draw.random() < 0.5}
    return body_of(draw.choice(lines)[:60], **options, **draw.choice(extras))


async def _outcome(client, number, lines):
    body, create = _mixed_request(number, lines), client.chat.completions.create
    if number % 10 == 0:  # This one leaves as it waits, or after its first text.
        body = body_of("a", max_tokens=400, n=4, logit_bias=NO_END, stream=body["stream"])
        try:
            async with await create(**body, timeout=600 if body["stream"] else 0.5) as stream:
                await anext(stream)
        except openai.APITimeoutError:
            pass
        return "hung up"
    reply = await create(**body)
    choices = [chunk.choices[0] async for chunk in reply] if body["stream"] else reply.choices
    is_whole = sum(bool(choice.finish_reason) for choice in choices) == body.get("n", 1)
    return "answered" if is_whole else "cut short"


async def _load(process, url, lines, count):
    numbers, outcomes = iter(range(count)), Counter()

    async def work():
        for number in numbers:
            try:
                outcomes[await _outcome(client, number, lines)] += 1
            except openai.APIError as error:
                outcomes[repr(error)] += 1
            if outcomes.total() % (count // 10) == 0:
                members = (process, *process.children(recursive=True))
                sizes = (size for p in members if (size := p.memory_info().rss / 1e6) > 20)
                print(outcomes.total(), "requests, MB:", *map(round, sizes), flush=True)

    async with connected(url) as client:
        await asyncio.gather(*(work() for _ in range(200)))
        await asyncio.sleep(1)
        metrics = await client.get(url.replace("/v1", "/metrics"), cast_to=str)
    counts = ("specfed_requests_total", "specfed_open_samples")
    print(dict(outcomes), *(m for m in metrics.splitlines() if m.startswith(counts)), sep="\n")


def load(lines, count=10_000):
    """A tenth of the requests hang up. The sizes are the server's, and then each rank's."""
    flags = ["--workers", *toy_models(), "--out", str(new_out())]
    with serving(flags, has_launcher=False) as (process, url):
        asyncio.run(_load(process, url, list(filter(str.strip, lines)), count))


CASES = {"clients": clients, "first_token": first_token, "load": load}

if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        CASES[case](Path(sys.argv[1], "newstest2014.en").read_text().splitlines())
