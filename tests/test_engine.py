"""The scheduler and the drafting policy, driven directly over the in-process transport."""

import functools
from unittest import mock

import oracle
import pytest
import tiny
import torch
from bench import ARITHMETIC_BOUND, DEAR_DRAFT, DISTANT, LETTERS, MEMORY_BOUND, NEAR, Bench
from hypothesis import given, settings
from hypothesis import strategies as st

from specfed_mpi.models.passes.cache import BLOCK, blocks_for
from specfed_mpi.models.passes.runner import Feed, Runner
from specfed_mpi.system.resources import LogitLimits

OWN_SETTINGS = [
    {},
    {"temperature": 0},
    {"weights": [1, 0], "top_k": 4},
    {"weights": [0, 1], "temperature": 1.4},
]
PROMPTS = [LETTERS[:shared] + own for shared in (1, 23, 24, 56, 70) for own in ("", "the fox")]
LONGEST = 45


@functools.cache
def truth(workers, prompt, own, sample):
    options = {"limit": LONGEST, "ends": (1, 2), "seed": 5, **OWN_SETTINGS[own]}
    return oracle.generate(workers, prompt, 0, sample, **options)


requests = st.tuples(
    st.sampled_from(PROMPTS),
    st.sampled_from(range(len(OWN_SETTINGS))),
    st.integers(1, 2),
    st.sampled_from([1, 2, 9, LONGEST, LONGEST]),
    st.sampled_from([None, 2]),
    st.sampled_from([None, None, None, 0, 1, 3, 8]),  # The request is aborted at this step.
)


@settings(max_examples=30)
@given(
    st.lists(st.lists(requests, min_size=3, max_size=8), min_size=1, max_size=2),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([160, 192, 256, 320, 1000]),
    st.sampled_from([0, 2, 8, MEMORY_BOUND, MEMORY_BOUND, DEAR_DRAFT, DISTANT, DISTANT]),
    st.sampled_from([1, 10]),
    st.sampled_from([4_000, 2**28]),
    st.sampled_from([BLOCK, 1024]),
)
def test_any_mix_gives_the_oracles_tokens_and_frees_every_block(
    zoo, calls, batch_size, cache_tokens, drafting, reach, held_bytes, prompt_piece
):
    options = {"batch_size": batch_size, "cache_tokens": cache_tokens, "reach": reach, "seed": 5}
    options |= {"gamma": drafting} if isinstance(drafting, int) else {"costs": drafting}
    limits = LogitLimits(held_bytes, held_bytes, held_bytes)
    with (
        mock.patch("specfed_mpi.worker.reader.logit_limits", lambda _: limits),
        mock.patch("specfed_mpi.models.loading.logit_limits", lambda _: limits),
        mock.patch("specfed_mpi.system.resources._CPU_PIECE", prompt_piece),
    ):
        bench = Bench(zoo, **options)
    for call in calls:
        rows = [
            {"prompt": prompt, "seed": 5, "n": n, "max_tokens": limit, "logprobs": top}
            | OWN_SETTINGS[own]
            for prompt, own, n, limit, top, _ in call
        ]
        # Half of the requests arrive while the others' rounds are in flight.
        ids = bench.add(rows[: len(rows) // 2])
        for step in range(9):
            ids += bench.add(rows[len(ids) :]) if step == 2 else []
            for request_id, (*_, aborted_at) in zip(ids, call, strict=False):
                if aborted_at == step:
                    bench.engine.abort(request_id)
            bench.step()
        found = {(s.request.id, s.sample): s.symbols for s in bench.finish()}
        for request_id, (prompt, own, n, limit, _, aborted_at) in zip(ids, call, strict=True):
            for sample in range(n):
                if aborted_at is None or (request_id, sample) in found:
                    wanted = truth(tuple(zoo.workers), prompt, own, sample)[:limit]
                    assert found[request_id, sample] == wanted
    bench.assert_empty()


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.integers(4, 20), st.sampled_from([0, 2, 40]))
def test_every_row_of_a_tree_reads_its_own_tokens(draw, size, states):
    """Follows what each block and state holds, as the kernels would store and copy it."""
    memory, lines, passes = [[None] * BLOCK for _ in range(size)], {}, []

    def forward(batch):
        segments = list(zip(batch.segments, batch.tables, strict=True))
        for (row, rows, start), table in segments:
            for at, token in enumerate(batch.tokens[row : row + rows], start):
                memory[table[at // BLOCK]][at % BLOCK] = token
        for source, target, count in batch.copies:
            memory[target][:count] = memory[source][:count]
        read = []
        for (_, rows, start), table in segments:
            held = tuple(token for block in table for token in memory[block])
            read += [held[: at + 1] for at in range(start, start + rows)]
        for row, rows, before, after in batch.pieces:
            text = (*(before.layers[0] if before else ()), *batch.tokens[row : row + rows])
            assert text == read[row + rows - 1]
            after.layers[0] = text
        passes.append([read[row] for row in batch.wanted])
        return torch.zeros(len(batch.wanted), 1)

    runner = Runner(forward, size, 50, 20, states)
    cache = runner.cache
    for _ in range(20):
        feeds = []
        for slot in range(3):
            if slot not in cache.sequences or draw.random() < 0.3:
                cache.release(slot)
                ending = draw.choices([1, 2], k=draw.choice([0, 3]))
                cache.admit(slot, [7] * draw.choice([1, 20, 32, 40, 64]) + ending)
                lines[slot] = ()
            settled = lines[slot] = lines[slot] + (7,) * draw.randint(0, 9)
            for _ in range(draw.randint(1, 3)):
                guess = tuple(draw.choices([7, 1], [9, 1], k=draw.randint(0, 20)))
                feeds.append(Feed(slot, settled + guess, len(guess) // 2 + 1, len(settled)))
        while (
            sum(blocks_for(len(s.prompt) + len(lines[n]) + 20) for n, s in cache.sequences.items())
            > size
        ):
            cache.release(max(cache.sequences))
        feeds, passes[:] = [feed for feed in feeds if feed.slot in cache.sequences], []
        list(runner.passes(feeds))
        texts = [(cache.sequences[feed.slot].prompt + feed.tokens, feed.wanted) for feed in feeds]
        assert [text for one in passes for text in one] == [
            text[: len(text) - back] for text, wanted in texts for back in reversed(range(wanted))
        ]
    for slot in range(3):
        cache.release(slot)
    assert cache.used_blocks == 0


def test_a_high_limit_costs_no_place_in_the_batch(zoo):
    bench = Bench(zoo, cache_tokens=1024, gamma=0, batch_size=12)
    finished = bench.run(
        [{"prompt": f"{n}", "max_tokens": 480, "stop": list("aeiost ")} for n in range(12)]
    )
    assert bench.rounds[0].batch_size == 12
    assert {sequence.finish_reason for sequence in finished} == {"stop"}


@pytest.mark.parametrize("protocol", ["exact", "redistribute"])
def test_a_full_cache_puts_sequences_back_and_changes_no_token(zoo, protocol):
    rows = [
        {"prompt": f"{n}", "max_tokens": 150, "logit_bias": {1: -100, 2: -100}} for n in range(4)
    ]
    tight, wide = (
        Bench(zoo, protocol=protocol, gamma=3, cache_tokens=size) for size in (288, 2000)
    )
    assert [s.symbols for s in tight.run(rows)] == [s.symbols for s in wide.run(rows)]
    sizes = [report.batch_size for report in tight.rounds]
    assert sizes[0] == 4 and 1 in sizes and tight.rows_run() > wide.rows_run()


@pytest.mark.parametrize("batch_size", [1, 16])
def test_interleaved_prefixes_are_computed_once(zoo, batch_size):
    prefixes = [f"{n}{LETTERS[:300]}" for n in range(4)]
    bench = Bench(zoo, gamma=0, batch_size=batch_size, cache_tokens=3000, max_new_tokens=3)
    finished = bench.run([prefixes[n % 4] + chr(65 + n) for n in range(16)])
    read = [(*s.request.tokens[0], *s.symbols[:-1]) for s in finished]
    assert bench.rows_run() == len({text[:end] for text in read for end in range(1, len(text) + 1)})
    assert max(report.batch_size for report in bench.rounds) == batch_size


def test_a_sample_too_large_for_the_cache_fails_alone(world, zoo):
    job = zoo.job | {"prompt": ["a", LETTERS[:200], LETTERS[:100], "b"], "cache_tokens": 128}
    job |= {"logit_bias": {1: -100, 2: -100}, "max_new_tokens": 20}
    run, whole = world.run(**job), world.run(**job | {"cache_tokens": None})
    assert [row["finish_reason"] for row in run.rows] == ["length", "error", "error", "length"]
    assert "--cache-tokens" in run.rows[1]["error"]
    assert 0 < len(run.tokens[2]) < 20 and run.tokens[2] == whole.tokens[2][: len(run.tokens[2])]
    path = run.folder / "generations.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[::3]))
    again = world.run(**job | {"cache_tokens": None}, out=run.folder)
    assert again.rows == whole.rows
    assert sorted(again.table("sequences")["index"]) == [0, 1, 2, 3]
    assert len(again.table("positions")["token"]) == 80


def test_an_engine_that_is_reset_starts_clean(zoo):
    bench = Bench(zoo, costs=MEMORY_BOUND, batch_size=2, cache_tokens=256, seed=5)
    for steps in (1, 2, 5):
        bench.add(PROMPTS)
        for _ in range(steps):
            bench.engine.step()
        bench.engine.reset()
        (sequence,) = bench.run([{"prompt": PROMPTS[3], "max_tokens": LONGEST}])
        assert sequence.symbols == truth(tuple(zoo.workers), PROMPTS[3], 0, 0)


def sources(sequences):
    return {p.guess_source for s in sequences for p in s.positions if p.is_accepted}


def test_the_policy_scouts_when_the_slow_worker_has_rows_to_spare(zoo):
    bench = Bench(zoo, costs=MEMORY_BOUND, batch_size=1, max_new_tokens=40)
    finished = bench.run(zoo.prompts)
    assert set(bench.asked()) == {(True, False), (False, True)}
    assert {"draft", "worker"} <= sources(finished)
    slow_rounds = bench.asked().count((False, True))
    assert slow_rounds < 0.7 * sum(len(sequence.symbols) for sequence in finished)


def test_the_policy_does_not_draft_when_every_row_costs(zoo):
    bench = Bench(zoo, costs=ARITHMETIC_BOUND, max_new_tokens=20, samples=4)
    bench.run(zoo.prompts)
    assert {report.gamma for report in bench.rounds} == {0}
    assert set(bench.asked()) == {(True, True)}


def test_a_distant_link_gets_rounds_in_flight_for_a_batch_and_for_one_sequence(zoo):
    bench = Bench(zoo, costs=DISTANT, max_new_tokens=20, samples=12, reach=1)
    bench.add(zoo.prompts)
    in_flight = []
    while not bench.engine.is_idle:
        bench.engine.step()
        in_flight.append(len(bench.engine.pipeline.rounds) + 1)
    assert max(in_flight) > 1 and bench.link.checks_in_flight
    bench.finish()
    bench.add([{"prompt": "the fox", "n": 1}])
    stages = []
    while not bench.engine.is_idle:
        bench.engine.step()
        stages.append(sum(one.is_first_exchange for one in bench.engine.pipeline.rounds) + 1)
    assert max(stages) > 1


def test_the_policy_takes_repeats_over_a_dear_draft(zoo):
    bench = Bench(zoo, costs=DEAR_DRAFT, batch_size=1, max_new_tokens=60, logit_bias={70: 50})
    finished = bench.run(["a"])
    assert sources(finished) == {"ngram"} and len(bench.rounds) < 15


def test_the_policy_gives_up_a_draft_that_is_wrong(zoo, tmp_path):
    def drafted_share(draft):
        costs = [NEAR, (0.03, 0.001), (0.05, 0.001), (0.05, 0.001)]
        bench = Bench(zoo, costs=costs, draft=draft, batch_size=1, max_new_tokens=60, temperature=0)
        late = [p for s in bench.run(zoo.prompts * 2)[5:] for p in s.positions]
        return sum(position.guess_source == "draft" for position in late) / len(late)

    wrong = tiny.save(tmp_path, tiny.build(seed=9))
    assert drafted_share(wrong) < 0.15 < 0.3 < drafted_share(zoo.workers[0])
