"""Takes from a run what a router is fitted to, and refuses a run that cannot give it."""

from dataclasses import replace

from specfed_mpi.errors import InputError
from specfed_mpi.report.intervals import FEWEST_RESAMPLED
from specfed_mpi.report.runs import Run
from specfed_mpi.report.scored import ScoredTokens, scored_tokens
from specfed_mpi.router.features import text_of

# One token with a probability of 0 would otherwise make a whole fold's loss infinite.
_LOWEST_LOGPROB = -100.0
_HOW_TO_SCORE = "Score prompts and their answers with --score --reference-field NAME."


def training_data(run: Run) -> ScoredTokens:
    if not run.settings["score"]:
        raise InputError(f"{run.folder} was not made with --score. {_HOW_TO_SCORE}")
    if len(run.worker_names) < 2:
        raise InputError(f"{run.folder} has one worker, so a router has nothing to choose.")
    scored = scored_tokens(run)
    count = len(set(map(text_of, scored.prompts)) - {""}) if scored else 0
    if scored is None or count < FEWEST_RESAMPLED:
        raise InputError(
            f"A router needs the scores of at least {FEWEST_RESAMPLED} different prompts, and "
            f"{run.folder} has {count}. {_HOW_TO_SCORE}"
        )
    for name, skipped in zip(run.worker_names, (~scored.was_scored_by).sum(0), strict=True):
        if skipped:
            raise InputError(
                f"In {run.folder}, {name} had a weight of 0 for {skipped:,} of the prompts, and "
                "did not score them. Score again with equal weights, and without a router."
            )
    return replace(scored, worker_logprobs=scored.worker_logprobs.clip(_LOWEST_LOGPROB))
