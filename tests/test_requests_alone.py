"""A request fails, streams and is aborted alone, and a long prompt holds nobody up."""

from types import SimpleNamespace
from unittest import mock

import oracle
import pytest
import tiny
import torch
from bench import DISTANT, LETTERS, Bench

from specfed_mpi.engine.updates import NewText

ENDLESS = {"logit_bias": {1: -100, 2: -100}}
POISON = "§"  # The first byte of this character is the token that gives NaN.


def poisoned(folder, tokens, **options):
    model = tiny.build(tie_word_embeddings=False, **options)
    with torch.no_grad():
        model.model.embed_tokens.weight[tokens] = torch.nan
    return tiny.save(folder, model)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`broken` is `sound`, but gives NaN once it has read the poison."""
    folder, tokenizer = tmp_path_factory.mktemp("poison"), tiny.byte_tokenizer()
    token = tokenizer.encode(POISON, add_special_tokens=False)[0]
    return SimpleNamespace(
        token=token,
        other=tiny.save(folder / "other", tiny.build(nudge=2)),
        sound=poisoned(folder / "sound", []),
        broken=poisoned(folder / "broken", [token]),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 3, "logprobs": 2},
        {"unit": "byte"},
        {"combine": "product", "top_p": 0.9},
        {"protocol": "redistribute"},
        {"score": True},
        {"score": True, "unit": "byte"},
    ],
    ids=str,
)
def test_a_prompt_with_nan_fails_alone(world, models, options):
    job = {"prompt": ["the fox", f"the {POISON} fox", "a dog"], "draft": models.other} | options
    if not options.get("score"):
        job |= {"max_new_tokens": 4, "seed": 3}
    run = world.run(workers=[models.other, models.broken], **job)
    sound = world.run(workers=[models.other, models.sound], **job)
    assert run.rows[::2] == sound.rows[::2] and run.summary["finish_reasons"]["error"] == 1
    assert f"{models.broken} (worker 2) gave NaN" in run.rows[1]["error"]
    assert (
        "already finished"
        in world.run(workers=[models.other, models.broken], **job, out=run.folder).output
    )


@pytest.mark.parametrize("prompts", [2, 200])
def test_a_model_that_fails_on_everything_ends_the_job_early(world, models, prompts):
    run = world.attempt(workers=[models.broken], prompt=[POISON] * prompts, batch_size=4)
    assert run.code == 1 and "No prompt has succeeded" in run.output and "NaN" in run.output
    assert len(run.rows) <= 20


def test_a_guess_never_decides_whether_a_request_succeeds(models):
    """The draft is made to guess the poison at every third position."""
    tokens = tiny.byte_tokenizer().encode("the fox")
    wanted = oracle.generate([models.sound], tuple(tokens), 0, limit=12, ends=())
    assert models.token not in wanted
    zoo = SimpleNamespace(workers=[models.broken], draft=models.other)
    bench = Bench(zoo, gamma=4, max_new_tokens=12)
    draft, asked = bench.engine.policy.guesser.draft, []

    def guess_poison(paths, step=draft.step):
        runs = step(paths)
        for (sequence, path), run in zip(paths, runs, strict=True):
            at = len(sequence.symbols) + len(path)
            if run:
                run[0].token = wanted[at] if at % 3 else models.token
                asked.append(run[0].token)
        return runs

    draft.step = guess_poison
    (sequence,) = bench.run([{"prompt_token_ids": tokens}])
    assert sequence.symbols == wanted and models.token in asked


@pytest.mark.parametrize("options", [{"gamma": 3}, {"gamma": 3, "unit": "byte"}], ids=str)
def test_nan_in_the_draft_costs_only_its_guesses(world, models, options):
    job = {"workers": [models.other], "prompt": [POISON, "a"], "max_new_tokens": 8} | options
    run = world.run(**job, draft=models.broken)
    assert run.rows == world.run(**job | {"gamma": 0}).rows
    assert run.summary["acceptance_rate"] is not None  # The sound prompt was drafted.


@pytest.mark.parametrize("options", [{"costs": DISTANT}, {"unit": "byte", "gamma": 2}], ids=str)
def test_streamed_pieces_join_to_the_text(zoo, options):
    bench = Bench(zoo, max_new_tokens=30, samples=2, stop=["ee", "s t"], **options)
    bench.add([*zoo.prompts, "a ", ""], streams=True)
    sequences = bench.finish()
    pieces = [update for update in bench.last_updates if isinstance(update, NewText)]
    for sequence in sequences:
        key = sequence.request.id, sequence.sample
        assert "".join(p.text for p in pieces if p[:2] == key) == sequence.output().text
    assert len(pieces) > 3 * len(sequences)


def test_an_abort_leaves_the_others_and_the_prefix_cache_alone(zoo):
    bench, prompt = Bench(zoo, costs=DISTANT, seed=5, max_new_tokens=20, **ENDLESS), LETTERS[:300]
    kept, dropped = bench.add([{"prompt": "a", "seed": 5}, {"prompt": prompt, "n": 500}])
    while not (bench.engine.pipeline.rounds and bench.rows_run() > 300):
        bench.step()
    bench.engine.abort(dropped)
    (sequence,) = bench.finish()
    bias = {"penalties": {"bias": ENDLESS["logit_bias"]}}
    assert sequence.request.id == kept
    assert sequence.symbols == oracle.generate(zoo.workers, "a", 0, limit=20, seed=5, **bias)
    bench.run([{"prompt": prompt, "max_tokens": 1}])
    assert bench.rows_run() < 10
    bench.assert_empty()


def test_running_sequences_go_on_while_a_long_prompt_is_read(zoo):
    with mock.patch("specfed_mpi.system.resources._CPU_PIECE", 64):
        bench = Bench(zoo, gamma=0, max_new_tokens=12, **ENDLESS)
    short, long = bench.add(["a", LETTERS])
    sequences = bench.finish()
    waiting = [r for r in bench.rounds if long in r.tokens and not r.tokens[long]]
    assert len(waiting) >= 5 and all(report.tokens[short] for report in waiting)
    assert max(report.exchanges[0].timing.rows[0] for report in bench.rounds) < 100
    bias = {"penalties": {"bias": ENDLESS["logit_bias"]}}
    assert sequences[1].symbols == oracle.generate(zoo.workers, LETTERS, 1, limit=12, **bias)
