"""A long prompt that is read in pieces gives the logits of one that is read at once."""

import random

import architectures
import oracle
import pytest
import torch
from runners import load, loaded, only_route, runner_of

from specfed_mpi.models.passes.cache import BLOCK
from specfed_mpi.models.passes.runner import Feed

PROMPT = tuple(random.Random(0).choices(range(3, 290), k=4 * BLOCK + 5))
GUESSES = (7, 8)


def read_in_pieces(runner, slot, prompt, most_tokens=BLOCK):
    """Returns each call's number of rows."""
    rows, has_more = [], True
    while has_more:
        before = runner.rows_computed
        has_more = runner.read_prompt_piece(slot, prompt, most_tokens)
        rows.append(runner.rows_computed - before)
    return rows


def first_feed(runner, slot, prompt):
    """Admits the prompt, and returns its first logits and the rows that they took."""
    before = runner.rows_computed
    runner.cache.admit(slot, prompt)
    return runner.logits([Feed(slot, GUESSES, 3)]), runner.rows_computed - before


def assert_right(name, prompt, logits):
    wanted = oracle.logits(name, [*prompt, *GUESSES])[-3:, : logits.shape[1]]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "route"),
    [
        *(("llama", route) for route in ("short", "padded", "unpadded", "uncached")),
        *(("qwen3_5_text", route) for route in ("paged", "plain", "own cache", "stepwise")),
        ("mamba", "paged"),
    ],
)
def test_each_route(model_type, route, tmp_path, monkeypatch):
    only_route(monkeypatch, route)
    name = architectures.save(model_type, tmp_path)
    runner = load(name, blocks=7, route=route)
    assert runner.read_prompt_piece(0, PROMPT, 2 * BLOCK + 3)
    # Other sequences pass through all the blocks that the pieces leave free.
    for token in (5, 6):
        first_feed(runner, 1, [token] * (4 * BLOCK + 1))
        runner.cache.release(1)
    assert read_in_pieces(runner, 0, PROMPT) == [BLOCK, BLOCK]
    logits, rows = first_feed(runner, 0, PROMPT)
    assert rows == 5 + len(GUESSES)
    assert_right(name, PROMPT, logits)
    runner.cache.release(0)
    assert runner.cache.used_blocks == 0


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_pieces_change_no_bit_of_a_llamas_logits(zoo, dtype):
    model, _ = loaded(zoo.draft, dtype=dtype)
    whole, pieces = runner_of(model), runner_of(model)
    pieces.cache.admit(0, PROMPT)
    assert read_in_pieces(pieces, 0, PROMPT, 2 * BLOCK) == [2 * BLOCK] * 2
    assert torch.equal(pieces.logits([Feed(0, GUESSES, 3)]), first_feed(whole, 0, PROMPT)[0])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_pieces_share_the_prefix_cache_and_give_their_blocks_back(model_type, tmp_path):
    name = architectures.save(model_type, tmp_path)
    runner, other = load(name), (*PROMPT[: 3 * BLOCK], *PROMPT[: BLOCK + 9])
    read_in_pieces(runner, 0, PROMPT)
    assert read_in_pieces(runner, 1, PROMPT) == [0]
    logits, rows = first_feed(runner, 1, PROMPT)
    assert (rows, runner.cache.used_blocks) == (5 + len(GUESSES), 5)
    assert_right(name, PROMPT, logits)
    assert max(read_in_pieces(runner, 2, other)) == BLOCK
    assert_right(name, other, first_feed(runner, 2, other)[0])
    # A slot's pieces are dropped if it is admitted with another prompt, or released.
    assert_right(name, PROMPT[1:], first_feed(runner, 0, PROMPT[1:])[0])
    runner.read_prompt_piece(3, PROMPT[2:], BLOCK)
    for slot in range(4):
        runner.cache.release(slot)
    assert runner.cache.used_blocks == 0


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_logits_inside_the_pieces_need_no_more_blocks(model_type, tmp_path):
    name = architectures.save(model_type, tmp_path)
    runner = load(name, blocks=5)
    read_in_pieces(runner, 0, PROMPT)
    logits = runner.logits([Feed(0, (), 50)])
    wanted = oracle.logits(name, list(PROMPT))[-50:, : logits.shape[1]]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
