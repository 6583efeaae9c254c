"""The paper's protocols, the audit and custom schemes."""

import numpy as np
import oracle
import pytest
from mpi_jobs import ROOT

TOP_P = f"{ROOT}/jobs/top_p.py:TopP"
LOSSY = ["renormalize", "redistribute"]


def positions_of(run):
    """Each row of the `positions` table, with its prompt and the tokens before it."""
    table, generations = run.table("positions"), run.rows
    assert len(table["index"]) == run.summary["generated_tokens"]
    for number, (index, position) in enumerate(zip(table["index"], table["position"], strict=True)):
        row = generations[index]
        yield (
            {n: column[number] for n, column in table.items()},
            row["prompt"],
            row["token_ids"][:position],
        )


@pytest.mark.parametrize("protocol", LOSSY)
def test_greedy_takes_the_argmax_of_the_estimate_and_records_epsilon(world, zoo, protocol):
    ks = [2, 30]
    run = world.run(
        **zoo.job, protocol=protocol, uplink_k=[2, "10%"], weights=[1, 3], temperature=0
    )
    means = []
    for row, prompt, before in positions_of(run):
        rebuilt, epsilon = zip(
            *(
                oracle.compress(oracle.distribution(worker, prompt, before), k, protocol)
                for worker, k in zip(zoo.workers, ks, strict=True)
            ),
            strict=True,
        )
        assert row["token"] == np.argmax(np.array([0.25, 0.75]) @ rebuilt)
        assert row["epsilon"] == pytest.approx(epsilon, abs=1e-5)
        assert list(row["entries"]) == ks
        means.append(np.dot([0.25, 0.75], epsilon))
    assert run.summary["bias_bound"] == pytest.approx(2 * np.mean(means), abs=1e-5)


def test_bytes_are_counted_and_the_batch_changes_nothing(mpi_world, world, zoo):
    job = zoo.job | {"protocol": "redistribute", "uplink_k": 32, "uplink_dtype": "float16"}
    run = mpi_world.run(**job)
    rounds = len(run.table("rounds")["seconds"])
    framing = run.summary["uplink_bytes"] - run.summary["scored_positions"] * (32 * 4 + 8)
    # A reply has a header of 11 bytes, two list markers, and 2 or 3 bytes for its buffer's length.
    assert 15 * 2 * rounds <= framing <= 16 * 2 * rounds
    assert run.table("rounds")["gamma"].max() == 4
    assert world.run(**job, batch_size=1).tokens == run.tokens


@pytest.mark.parametrize("options", [{"protocol": "dense"}, {"protocol": "redistribute"}], ids=str)
def test_the_bias_bound_covers_sixteen_bit_rounding(world, zoo, options):
    run = world.run(**zoo.job | {"max_new_tokens": 6}, **options, uplink_dtype="float16")
    biases = []
    for _, prompt, before in positions_of(run):
        each = np.array([oracle.distribution(worker, prompt, before) for worker in zoo.workers])
        sent = each.astype(np.float16).astype(float)
        biases.append(abs((sent / sent.sum(1, keepdims=True) - each).mean(0)).sum())
    assert run.summary["mean_epsilon"] == 0 < np.mean(biases) < run.summary["bias_bound"] < 2e-3


def test_the_audit_matches_an_independent_computation(world, zoo):
    sampling, weights = {"temperature": 0.8, "on_models": True}, np.array([0.25, 0.75])
    job = zoo.job | {
        "protocol": "dense",
        "temperature": 0.8,
        "weights": [1, 3],
        "max_new_tokens": 10,
    }
    run = world.run(**job, audit_k=[3, "10%", "100%"])
    assert run.tokens == world.run(**job).tokens
    cases = [(k, protocol) for k in (3, 30, 300) for protocol in LOSSY]
    figures = []
    for row, prompt, before in positions_of(run):
        each = np.array([oracle.distribution(w, prompt, before, **sampling) for w in zoo.workers])
        p, q = weights @ each, oracle.distribution(zoo.draft, prompt, before, **sampling)
        assert row["acceptance"] == pytest.approx(np.minimum(p, q).sum(), abs=1e-5)
        for number, case in enumerate(cases):
            rebuilt, epsilon = map(
                np.array, zip(*(oracle.compress(x, *case) for x in each), strict=True)
            )
            bias, acceptance = (
                abs(weights @ rebuilt - p).sum(),
                np.minimum(weights @ rebuilt, q).sum(),
            )
            assert row["audit_epsilon"][number] == pytest.approx(epsilon, abs=1e-5)
            assert row["audit_local_error"][number] == pytest.approx(
                abs(rebuilt - each).sum(1), abs=1e-5
            )
            assert row["audit_bias"][number] == pytest.approx(bias, abs=1e-5)
            assert row["audit_acceptance"][number] == pytest.approx(acceptance, abs=1e-5)
            figures.append((weights @ epsilon, bias, abs(acceptance - np.minimum(p, q).sum())))
    means = np.reshape(figures, (-1, len(cases), 3)).mean(0)
    for entry, case, mean in zip(run.summary["audit"], cases, means, strict=True):
        assert (entry["k"], entry["protocol"], entry["violations"]) == (*case, 0)
        assert [entry[n] for n in ("epsilon", "bias", "acceptance_shift")] == pytest.approx(
            mean, abs=1e-5
        )


def test_a_custom_scheme_runs_and_is_audited(mpi_world, world, zoo):
    job = zoo.job | {"protocol": TOP_P, "uplink_k": 300, "max_new_tokens": 8}
    run, audited = mpi_world.run(**job), world.run(**job, audit_k=[300])
    assert run.tokens == audited.tokens
    for row, prompt, before in positions_of(run):
        masses = np.sort(oracle.distribution(zoo.workers[0], prompt, before))[::-1].cumsum()
        assert row["epsilon"][0] == pytest.approx(1 - masses[masses >= 0.95][0], abs=1e-5)
    *_, custom = audited.summary["audit"]
    assert (custom["protocol"], custom["violations"]) == ("TopP", 0)
    assert 0 < custom["bias"] <= 2 * custom["epsilon"] < 0.1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("class Other: pass", "Mine"),
        ("def (", "SyntaxError"),
        (
            "from specfed_mpi.protocols.compression import Compressor\n"
            "class Mine(Compressor):\n"
            "    def encode(self, p): return b''\n"
            "    def rebuild(self, data): return [1.0] * self.size",
            "sum to 1",
        ),
    ],
)
def test_a_broken_scheme_is_refused(world, zoo, tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    assert cause in world.refusal(**zoo.job, protocol=f"{tmp_path}/mine.py:Mine")


def test_k_above_the_vocabulary_is_refused(world, zoo):
    assert "above the vocabulary's 300" in world.refusal(
        **zoo.job, protocol="renormalize", uplink_k=301
    )


def test_filters_with_a_lossy_protocol_get_a_note(world, zoo):
    assert "--uplink-k" in world.run(**zoo.job, protocol="renormalize", top_k=5).output
    assert "--uplink-k" not in world.run(**zoo.job, top_k=5).output


def test_a_draft_identical_to_the_only_worker_is_always_accepted(world, zoo):
    run = world.run(**zoo.job | {"workers": zoo.draft}, protocol="dense")
    assert run.summary["acceptance_rate"] == 1
