"""An ensemble as a model of lm-evaluation-harness.

Text is split, cut and windowed here as the harness's hf backend does it, so that scores compare.
"""

from dataclasses import dataclass
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from specfed_mpi.api import Ensemble, Sample
from specfed_mpi.errors import InputError

Row = dict[str, Any]
_LISTS = ("workers", "weights", "device", "dtype")  # joined by +, as commas part the arguments
_SPARE_TOKENS = 16  # of a context, for the cuts that bytes are read through


@dataclass
class _Worker:
    tokenizer: Any
    context: int

    @property
    def start(self) -> int:
        bos = self.tokenizer.bos_token_id
        return int(self.tokenizer.eos_token_id if bos is None else bos)

    def encode(self, text: str) -> list[int]:
        has_start = text.startswith(self.tokenizer.decode(self.start))
        return list(self.tokenizer.encode(text, add_special_tokens=not has_start))

    def split(self, context: str, text: str) -> tuple[list[int], list[int]]:
        """White space that ends the context goes to the text."""
        if not context:
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
            return [self.start], tokens[tokens[:1] == [self.start] :]
        before = self.encode(context.rstrip())
        return before, self.encode(context + text)[len(before) :]


def _checked(results: list[Any]) -> list[Any]:
    failed: list[Sample] = [result for result in results if result.error]
    if failed:
        raise InputError(f"Request {failed[0].index} cannot be run: {failed[0].error}")
    return results


@register_model("specfed")
class HarnessModel(LM):  # type: ignore[misc]
    def __init__(
        self,
        ensemble: Ensemble | None = None,
        max_length: int | None = None,
        max_batch_size: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """Takes a loaded ensemble, or the keywords for one."""
        super().__init__()
        if "pretrained" in settings:
            settings["workers"] = settings.pop("pretrained")
        for name in settings.keys() & {"device", "batch_size"}:
            if str(settings[name]).startswith("auto"):
                del settings[name]
        for name in settings.keys() & _LISTS:
            if isinstance(settings[name], str):
                settings[name] = settings[name].split("+")
        self._ensemble = ensemble or Ensemble(**settings)
        self._template_arguments = settings.get("chat_template_kwargs") or chat_template_args or {}
        self._workers = [
            _Worker(tokenizer, min(context, max_length or context))
            for tokenizer, context in self._ensemble.tokenizers()
        ]
        self._on_bytes = self._ensemble.unit == "byte"
        for worker in self._workers if self._on_bytes else ():
            worker.context -= _SPARE_TOKENS
        self._context = min(worker.context for worker in self._workers)
        self._templates_differ = len({str(w.tokenizer.chat_template) for w in self._workers}) > 1
        self._renderings: dict[str, list[str]] = {}  # by the first worker's, where they differ
        self._awaits_renderings = False

    @property
    def tokenizer_name(self) -> str:
        return "+".join(w.tokenizer.name_or_path.replace("/", "__") for w in self._workers)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InputError("Each worker uses its default chat template. Name none.")
        self._awaits_renderings = chat_template and self._templates_differ
        return str(self._workers[0].tokenizer.chat_template) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The harness holds the first worker's text, and the others' are kept here."""
        texts = [
            worker.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_arguments,
            )
            for worker in self._workers
        ]
        if self._templates_differ:
            self._renderings[texts[0]] = texts
        return str(texts[0])

    def _each(self, context: str) -> list[tuple[_Worker, str]]:
        if self._awaits_renderings and context and context not in self._renderings:
            raise InputError(
                "The workers' chat templates differ, and a request has only the first one's text. "
                "If it was cached, drop --cache_requests."
            )
        texts = self._renderings.get(context, [context] * len(self._workers))
        return list(zip(self._workers, texts, strict=True))

    def _window(self, contexts: list[list[int]], tokens: list[int]) -> Row:
        if not 0 < len(tokens) <= self._context:
            raise InputError(
                f"A continuation has {len(tokens)} tokens, and up to {self._context} fit."
            )
        pairs = zip(self._workers, contexts, strict=True)
        kept = [context[len(tokens) - worker.context - 1 :] for worker, context in pairs]
        return {"prompt_token_ids": kept, "reference_token_ids": tokens}

    def _pair(self, context: str, text: str) -> Row:
        each = self._each(context)
        contexts, texts = zip(*(worker.split(own, text) for worker, own in each), strict=True)
        spaces = {own[len(own.rstrip()) :] for _, own in each}
        if len(spaces if self._on_bytes else set(map(tuple, texts))) > 1:
            # Their templates end in different space.
            tokens = self._workers[0].tokenizer.encode(text, add_special_tokens=False)
            return self._window([worker.encode(own) for worker, own in each], tokens)
        return self._window(list(contexts), texts[0])

    def _answer(self, kind: str, requests: list[Any], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results

    def _scores(self, rows: list[Any]) -> list[tuple[float, bool]]:
        scores = _checked(self._ensemble.score(rows))
        return [(-float("inf") if s.logprob is None else s.logprob, s.is_greedy) for s in scores]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        scores = self._scores([self._pair(*request.args) for request in requests])
        return self._answer("loglikelihood", requests, scores)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        if self._on_bytes:  # no window of tokens suits every worker
            scores = self._scores([request.args[0] for request in requests])
            return self._answer("loglikelihood_rolling", requests, [total for total, _ in scores])
        first, owners, rows = self._workers[0], [], []
        for number, request in enumerate(requests):
            tokens = first.encode(request.args[0])
            for window in get_rolling_token_windows(tokens, first.start, self._context, 1):
                context, text = make_disjoint_window(window)
                owners.append(number)
                rows.append(self._window([context] * len(self._workers), text))
        totals = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self._scores(rows), strict=True):
            totals[number] += logprob
        return self._answer("loglikelihood_rolling", requests, totals)

    def _generation(self, context: str, options: dict[str, Any]) -> Row:
        own = dict(normalize_gen_kwargs(options))
        limit, stops, samples = own.pop("max_gen_toks"), own.pop("until"), own.pop("do_sample")
        if limit >= self._context:
            raise InputError(f"max_gen_toks is {limit}, and the context only {self._context}.")
        own["temperature"] = (own.get("temperature") or 1.0) if samples else 0.0
        tokens = [w.encode(text)[limit - w.context :] for w, text in self._each(context)]
        own |= {"max_tokens": limit, "stop": list(filter(None, stops))}
        return {"prompt_token_ids": tokens, "sampling_params": own}

    def generate_until(self, requests: list[Any]) -> list[str]:
        rows = [self._generation(*request.args) for request in requests]
        texts = [sample.text for sample in _checked(self._ensemble.generate(rows))]
        return self._answer("generate_until", requests, texts)
