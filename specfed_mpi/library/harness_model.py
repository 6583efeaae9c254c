"""An ensemble as a model of lm-evaluation-harness.

Text is split, cut and decoded here as the harness's hf backend does it, so that scores compare.
"""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from specfed_mpi import Ensemble, Sample, Score
from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import InputError
from specfed_mpi.library.arguments import for_ensemble
from specfed_mpi.library.harness_arguments import ensemble_keywords
from specfed_mpi.library.harness_tokenizer import Chat, HarnessTokenizer

Row = dict[str, Any]
_SPARE_TOKENS = 16  # On bytes, a worker needs this much context to try other splits of a text.
# With --use_cache, requests run in groups, which double until one takes this long.
_FIRST_GROUP = 16
_GROUP_SECONDS = 60.0


def _logprob(score: Score) -> float:
    return -float("inf") if score.logprob is None else score.logprob


@register_model("specfed")
class HarnessModel(LM):  # type: ignore[misc]
    def __init__(
        self,
        ensemble: Ensemble | None = None,
        max_length: int | None = None,
        max_batch_size: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        **model_args: Any,
    ) -> None:
        """Takes a loaded ensemble, or the keywords for one. The other arguments are hf's."""
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking=True needs think_end_token, such as </think>.")
        keywords = ensemble_keywords(model_args)
        if ensemble and keywords:
            raise InputError(f"The ensemble is already loaded, so drop {', '.join(keywords)}.")
        settings = settings_from(for_ensemble(keywords, {}))
        self._seed = settings.seed if "seed" in settings.model_fields_set else None
        self._template_arguments = settings.chat_template_kwargs | (chat_template_args or {})
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking
        self._is_thinking = bool(enable_thinking)
        self._think_end = int(end) if (end := str(think_end_token)).isdigit() else think_end_token

        self._ensemble = ensemble or Ensemble(**keywords)
        self._on_bytes = self._ensemble.unit == "byte"
        spare = _SPARE_TOKENS if self._on_bytes else 0
        self._workers = [
            HarnessTokenizer(tokenizer, min(context, max_length or context) - spare, add_bos_token)
            for tokenizer, context in self._ensemble.tokenizers()
        ]
        self._context = min(worker.context for worker in self._workers)
        self._templates_differ = len({str(w.tokenizer.chat_template) for w in self._workers}) > 1
        # The harness holds one text for a chat. This maps it to each worker's text.
        self._renderings: dict[str, list[str]] = {}
        self._awaits_renderings = False

    @property
    def tokenizer_name(self) -> str:
        return "+".join(w.tokenizer.name_or_path.replace("/", "__") for w in self._workers)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InputError("Each worker uses its default chat template. Name none.")
        self._awaits_renderings = chat_template and self._templates_differ
        return str(self._workers[0].tokenizer.chat_template) if chat_template else None

    def apply_chat_template(self, chat_history: Chat, add_generation_prompt: bool = True) -> str:
        options = self._template_arguments | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        rendered = [worker.render(chat_history, **options) for worker in self._workers]
        texts = [text for text, _ in rendered]
        # A text without its system message could stand for several chats.
        shown = next((text for text, is_whole in rendered if is_whole), texts[0])
        if self._templates_differ:
            self._renderings[shown] = texts
        return shown

    def _each(self, context: str) -> list[tuple[HarnessTokenizer, str]]:
        """Pairs each worker with its text of a request's context."""
        if self._awaits_renderings and context and context not in self._renderings:
            raise InputError(
                "The workers' chat templates differ, and a request has only one worker's text. "
                "If it was cached, drop --cache_requests."
            )
        texts = self._renderings.get(context, [context] * len(self._workers))
        return list(zip(self._workers, texts, strict=True))

    def _run(
        self,
        kind: str,
        requests: list[Any],
        rows: list[list[Any]],
        call: Callable[[list[Any]], list[Any]],
        answer: Callable[[Any, list[Any]], Any],
    ) -> list[Any]:
        """Sends each request's rows to `call`, and returns `answer(request, results)` for each.

        The answers go to the harness's cache as they come, so that a stopped run keeps its work.
        """
        answers: list[Any] = []
        size = len(requests) if self.cache_hook.dbdict is None else _FIRST_GROUP
        while (start := len(answers)) < len(requests):
            group, began = slice(start, start + size), time.monotonic()
            returned = call(sent := [row for each in rows[group] for row in each])
            if len(returned) != len(sent):
                raise InputError("The harness takes one sample a request. Use a task's repeats.")
            results = iter(returned)
            for request, each in zip(requests[group], rows[group], strict=True):
                found = list(islice(results, len(each)))
                if errors := [result.error for result in found if result.error]:
                    raise InputError(f"Request {len(answers)} cannot be run: {errors[0]}")
                answers.append(answer(request, found))
                self.cache_hook.add_partial(kind, request.args, answers[-1])
            if time.monotonic() - began < _GROUP_SECONDS:
                size *= 2
        return answers

    def _window(self, contexts: list[list[int]], tokens: list[int]) -> Row:
        """Returns a row that scores the tokens after as much of each worker's context as fits."""
        if not 0 < len(tokens) <= self._context:
            raise InputError(
                f"A continuation has {len(tokens)} tokens, and up to {self._context} fit."
            )
        pairs = zip(self._workers, contexts, strict=True)
        kept = [context[len(tokens) - worker.context - 1 :] for worker, context in pairs]
        return {"prompt_token_ids": kept, "reference_token_ids": tokens}

    def _pair(self, context: str, text: str) -> Row:
        each = self._each(context)
        contexts, texts = zip(*(worker.split(read, text) for worker, read in each), strict=True)
        spaces = {read[len(read.rstrip()) :] for _, read in each}
        if len(spaces if self._on_bytes else set(map(tuple, texts))) > 1:
            # The templates end in different white space, so it stays with each context.
            contexts = tuple(worker.encode(read) for worker, read in each)
            return self._window(list(contexts), self._workers[0].bare(text))
        return self._window(list(contexts), texts[0])

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        if self._is_thinking:
            raise InputError("enable_thinking=True suits only tasks that generate text.")
        return self._run(
            "loglikelihood",
            requests,
            [[self._pair(*request.args)] for request in requests],
            self._ensemble.score,
            lambda _, scores: (_logprob(scores[0]), scores[0].is_greedy),
        )

    def _rolling_windows(self, text: str) -> list[Any]:
        if self._on_bytes:  # No window of tokens suits every worker, so the ensemble cuts the text.
            return [text]
        first = self._workers[0]
        windows = get_rolling_token_windows(first.encode(text), first.start, self._context, 1)
        return [
            self._window([context] * len(self._workers), tokens)
            for context, tokens in map(make_disjoint_window, windows)
        ]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._run(
            "loglikelihood_rolling",
            requests,
            [self._rolling_windows(request.args[0]) for request in requests],
            self._ensemble.score,
            lambda _, scores: sum(map(_logprob, scores), 0.0),
        )

    def _generation(self, context: str, gen_kwargs: dict[str, Any], seen: Counter[str]) -> Row:
        """`seen` counts equal requests, which the harness sends for a task's `repeats`."""
        options = dict(normalize_gen_kwargs(gen_kwargs))
        limit, stops = options.pop("max_gen_toks"), options.pop("until")
        if limit >= self._context:
            raise InputError(f"max_gen_toks is {limit}, and the context only {self._context}.")
        is_sampled = options.pop("do_sample")
        options["temperature"] = (options.get("temperature") or 1.0) if is_sampled else 0.0
        # The harness hands its --seed to a model only by seeding torch.
        seeds = options.get("seed"), self._seed, torch.initial_seed()
        key = json.dumps([next(seed for seed in seeds if seed is not None), context])
        seen[key] += 1
        options["seed"] = int.from_bytes(hashlib.shake_128(f"{key}{seen[key]}".encode()).digest(7))
        # Decoding may drop a first space, so a stop string that starts with one is applied later.
        options["stop"] = [stop for stop in stops if stop and not stop.startswith(" ")]
        tokens = [w.encode(text)[limit - w.context :] for w, text in self._each(context)]
        return {"prompt_token_ids": tokens, "sampling_params": options | {"max_tokens": limit}}

    def _generated_text(self, request: Any, samples: list[Sample]) -> str:
        """Returns the answer without special tokens, the reasoning or the stop string."""
        (sample,), tokenizer, think_end = samples, self._workers[0].tokenizer, self._think_end
        if self._on_bytes:
            text = sample.text
            think_end = tokenizer.decode(think_end) if isinstance(think_end, int) else think_end
        elif isinstance(think_end, int):
            ends = (n for n, token in enumerate(sample.token_ids, 1) if token == think_end)
            answer = sample.token_ids[max(ends, default=0) :]
            text, think_end = tokenizer.decode(answer, skip_special_tokens=True).lstrip(), None
        else:
            text = tokenizer.decode(sample.token_ids, skip_special_tokens=True)
        stops = [*normalize_gen_kwargs(request.args[1])["until"], tokenizer.eos_token]
        return str(postprocess_generated_text(text, list(filter(None, stops)), think_end))

    def generate_until(self, requests: list[Any]) -> list[str]:
        seen = Counter[str]()
        return self._run(
            "generate_until",
            requests,
            [[self._generation(request.args[0], request.args[1], seen)] for request in requests],
            self._ensemble.generate,
            self._generated_text,
        )
