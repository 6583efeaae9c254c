"""Defines every setting once, for the flags, TOML files, validation and the run's record."""

import json
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self, cast, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from specfed_mpi.errors import InputError
from specfed_mpi.models.spec import ModelSpec

DEFAULT_WORKERS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOSSY_PROTOCOLS = ("renormalize", "redistribute")
PROTOCOLS = ("exact", "dense", *LOSSY_PROTOCOLS)
DEFAULT_PASSAGE_TEMPLATE = "{passage}\n\nQuestion: {question}"
PAPER_GAMMA = 4
PAPER_K = 320
MAX_GAMMA = 64
AUTO_GAMMA = 24  # No draft is longer than this under --gamma auto.
MAX_LOGPROBS = 256
MAX_CHOICES = 1024
SITE_PREFIX = "site:"  # A worker with this prefix runs at another institution.
MOST_ROUNDS = 4  # At most this many rounds are in flight at once.

# These settings cannot change a token, so a resumed run or another shard may differ in them.
SPEED_SETTINGS = {
    "batch_size", "cache_tokens", "device", "gpu_mode", "threads", "timeout", "allow_pickle",
    "with_members", "federation",
    "min_workers",  # This one can change a token, but then the row says who took part.
}  # fmt: skip
EXACT_SPEED_SETTINGS = {"draft", "gamma", "reach", "cap"}
CONSTRAINTS = ("json_schema", "regex", "one_of", "grammar")  # A request has at most one of these.
TOOL_CHOICES = ["auto", "none", "required"]  # Any other choice is a tool's name.
# A row or a call may give these settings for itself.
REQUEST_SETTINGS = (
    "temperature", "top_k", "top_p", "min_p", "seed", "max_new_tokens", "stop", "samples",
    "logprobs", "weights", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "tools", "chat_template_kwargs", "combine", "weighting", "router",
    "tool_choice", "parallel_tool_calls", *CONSTRAINTS,
)  # fmt: skip
PER_WORKER_SETTINGS = ("template", "template_file", "system")
# Other engines have these names for some of those settings.
SPELLINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "samples",
    "top_logprobs": "logprobs",
}
# These settings take any text, in which these words have a fixed meaning.
_FIXED_WORDS = {
    "protocol": PROTOCOLS,
    "draft": ["none"],
    "documents": ["none"],
    "tool_choice": TOOL_CHOICES,
}
_SCHEMA_KEYWORD = re.compile(
    r"type|enum|const|\$.*|(all|any|one)Of|not|if|required|format|pattern|multipleOf|contains"
    r"|(min|max|exclusiveM|depend)\w+|\w*([Pp]ropert(ies|yNames)|[Ii]tems)"
)
# transformers takes these arguments for itself, so they would never reach a template.
_NOT_TEMPLATE_ARGUMENTS = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation",
    "max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict",
    "return_tensors", "sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "tools",
    "truncation",
}  # fmt: skip


def _from_json(value: Any) -> Any:
    """Parses a nested value from JSON text, since a flag or a table's cell can hold only text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"""should be JSON, as in '{{"name": false}}' ({error})""") from None


def _template_arguments(value: dict[str, Any]) -> dict[str, Any]:
    if taken := sorted(value.keys() & _NOT_TEMPLATE_ARGUMENTS):
        raise ValueError(f"{taken[0]} is not an argument of a chat template")
    return value


def _schema(value: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema ignores unknown keys, so an example of the output would constrain nothing."""
    if value and not any(map(_SCHEMA_KEYWORD.fullmatch, value)):
        raise ValueError(f"is no JSON schema: it has the key {next(iter(value))!r}, but no type")
    return value


def _distinct(choices: list[str]) -> list[str]:
    if repeated := [choice for choice, count in Counter(choices).items() if count > 1]:
        raise ValueError(f"has {repeated[0]!r} twice")
    return choices


Nested = BeforeValidator(_from_json)
PerWorker = str | list[str]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = dict[Annotated[str, Field(pattern=r"^\d+$")], Annotated[float, Field(ge=-100, le=100)]]
Text = Annotated[str, Field(min_length=1)]
Choices = Annotated[
    list[Text], Field(min_length=1, max_length=MAX_CHOICES), AfterValidator(_distinct)
]
Positive = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
# A top-p of 0 keeps only the likeliest token, and so does any mass below that token's share.
Nucleus = Annotated[Share, AfterValidator(lambda mass: mass or 1e-9)]


def option(default: Any, group: str, value: str, description: str) -> Any:
    return Field(default, title=value, description=description, json_schema_extra={"group": group})


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    workers: Annotated[list[str], Field(min_length=1)] = option(
        DEFAULT_WORKERS, "models", "MODEL", "hub names, folders, GGUF files or site:NAME; "
        "NAME@REVISION pins a hub model (default: SmolLM2-360M-Instruct, SmolLM2-1.7B-Instruct)",
    )  # fmt: skip
    weights: list[float] = option(
        [], "models", "W", "one per worker; scaled to sum to 1 (default: equal)"
    )
    weighting: Literal["fixed", "prompt"] | None = option(
        None, "models", "fixed|prompt", "prompt: multiply each weight by the worker's probability "
        "of the question (default: prompt if any worker has documents)",
    )  # fmt: skip
    router: str | None = option(
        None, "models", "FILE", "weights for each prompt, from python -m specfed_mpi.router"
    )
    combine: Literal["mean", "product"] = option(
        "mean",
        "models",
        "mean|product",
        "of the distributions; a product's weights may be negative",
    )
    draft: str = option(
        "", "models", "MODEL", "the draft model, or none (default: SmolLM2-135M-Instruct "
        "with the default workers)",
    )  # fmt: skip
    unit: Literal["auto", "token", "byte"] = option(
        "auto", "models", "auto|token|byte", "what the workers agree on; auto: tokens where that "
        "loses nothing, and bytes for different tokenizers",
    )  # fmt: skip
    allow_pickle: bool = option(
        False, "models", "", "load hub weights that exist only as a pickled .bin file"
    )

    documents: list[str] = option(
        [], "documents", "PATH", "one per worker: a file or a folder on that worker's host, or none"
    )
    passage_template: str = option(
        DEFAULT_PASSAGE_TEMPLATE, "documents", "TEXT", "a worker's prompt, with {passage}, "
        r"{question} and maybe {source}; \n is a newline "
        r"(default: {passage}\n\nQuestion: {question})",
    )  # fmt: skip
    embedding_model: str | None = option(
        None, "documents", "MODEL", "search by this model's embeddings, and not by keywords"
    )

    federation: str | None = option(
        None, "sites", "DIR", "the keys that python -m specfed_mpi.invite made, for site:NAME"
    )
    min_workers: Positive | None = option(
        None, "sites", "N", "go on without a site that stays away, while N workers remain "
        "(default: stop)",
    )  # fmt: skip

    prompts: str | None = option(
        None, "prompts", "FILE", ".txt (one a line), .jsonl, .json, .csv, .tsv or .parquet, "
        "also gzipped (default: a few built-in prompts)",
    )  # fmt: skip
    format: Literal["auto", "txt", "jsonl", "json", "csv", "tsv", "parquet"] = option(
        "auto", "prompts", "NAME", "of --prompts, where its name misleads: txt, jsonl, csv, ..."
    )
    prompt: list[str] = option([], "prompts", "TEXT", "prompts typed here, for a quick try")
    dataset: str | None = option(None, "prompts", "NAME", "a hub data set or its folder")
    subset: str | None = option(None, "prompts", "NAME", "the data set's configuration")
    split: str | None = option(None, "prompts", "NAME", "the data set's split (default: test)")
    field: str | None = option(
        None, "prompts", "NAME", "the prompt's column; dotted if nested, as in translation.en"
    )
    id_field: str | None = option(
        None, "prompts", "NAME", "a column to copy to the output as id (default: id or custom_id)"
    )
    template: PerWorker = option(
        "{prompt}",
        "prompts",
        "TEXT",
        "wraps each prompt, and fills {column}; one, or one per worker",
    )
    template_file: PerWorker | None = option(None, "prompts", "FILE", "the same, of several lines")
    system: PerWorker | None = option(
        None, "prompts", "TEXT", "a system message for every prompt; one, or one per worker"
    )
    reference_field: str | None = option(None, "prompts", "NAME", "the expected answer's column")
    references: str | None = option(None, "prompts", "FILE", "expected answers, one per prompt")
    encoding: str = option(
        "utf-8", "prompts", "NAME", "of the prompt, reference, template and document files"
    )
    skip_lines: Annotated[int, Field(ge=0)] = option(
        0, "prompts", "N", "lines to skip at the top of --prompts, such as a title"
    )
    quoting: Literal["on", "off"] = option(
        "on", "prompts", "on|off", "off: quotation marks in a .csv or .tsv are ordinary text"
    )
    chat: Literal["auto", "off"] = option(
        "auto", "prompts", "auto|off", "auto: each model's own chat template, if it has one"
    )
    chat_template_kwargs: Annotated[dict[str, Any], Nested, AfterValidator(_template_arguments)] = (
        option({}, "prompts", "JSON", """for chat templates, as in '{"enable_thinking": false}'""")
    )
    tools: Annotated[list[dict[str, Any]], Nested] | None = option(
        None, "prompts", "JSON", "functions that the chat template describes to the models"
    )
    heal: Literal["on", "off"] = option(
        "on", "prompts", "on|off", "let the models choose the token for white space that ends a "
        "raw prompt",
    )  # fmt: skip
    row_settings: Literal["on", "off"] = option(
        "on", "prompts", "on|off", "off: columns such as temperature and system are only data"
    )
    shuffle: Seed | None = option(None, "prompts", "SEED", "shuffle, before --limit")
    limit: Positive | None = option(None, "prompts", "N", "take N prompts, before --shard")
    shard: str | None = option(
        None, "prompts", "I/N", "take every Nth prompt, from I = 0, and write to OUT/shard-I"
    )

    samples: Positive = option(1, "sampling", "N", "generations per prompt")
    max_new_tokens: Positive = option(512, "sampling", "N", "the longest generation")
    stop: list[Text] = option(
        [], "sampling", "TEXT", r"end at this text; \n, \t and \\ mean newline, tab and backslash"
    )
    temperature: Annotated[float, Field(ge=0, le=10)] = option(1.0, "sampling", "T", "0 is greedy")
    temperature_on: Literal["ensemble", "models"] | None = option(
        None, "sampling", "ensemble|models", "temper the average or each model (default: "
        "ensemble for exact; the other protocols always temper the models)",
    )  # fmt: skip
    top_k: Annotated[int, Field(ge=0, lt=2**63)] | None = option(
        None, "sampling", "N", "keep each model's N likeliest tokens; the paper's K is --uplink-k"
    )
    top_p: Nucleus | None = option(
        None, "sampling", "P", "keep each model's likeliest tokens up to this mass"
    )
    min_p: Share | None = option(
        None, "sampling", "P", "keep tokens at least P times as likely as the model's best"
    )
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = option(
        1.0, "sampling", "X", "transformers': above 1, discourages the prompt's and output's tokens"
    )
    presence_penalty: Penalty = option(
        0.0, "sampling", "X", "OpenAI's: taken once from the logit of each token in the output"
    )
    frequency_penalty: Penalty = option(0.0, "sampling", "X", "the same, for each time it occurs")
    logit_bias: Annotated[Bias, Nested] = option(
        {}, "sampling", "JSON", """added to logits by token id, as in '{"314": -100}'"""
    )
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = option(
        None, "sampling", "N", "record each token's log-probabilities, and the N likeliest tokens"
    )
    seed: Seed = option(0, "sampling", "N", "fixes every random draw")
    json_schema: Annotated[dict[str, Any], Nested, AfterValidator(_schema)] | None = option(
        None, "sampling", "JSON|FILE", "the output is JSON that fits this schema; "
        """'{"type": "object"}' is any object""",
    )  # fmt: skip
    regex: Text | None = option(None, "sampling", "R", "the whole output matches this expression")
    one_of: Choices | None = option(
        None, "sampling", "TEXT", "the output is one of these; rows give each one's probability"
    )
    grammar: Text | None = option(None, "sampling", "FILE", "the output follows this Lark or GBNF")
    tool_choice: Text = option(
        "auto", "sampling", "CHOICE", "auto, none, required, or the name of the tool to call"
    )
    parallel_tool_calls: Literal["on", "off"] = option(
        "on", "sampling", "on|off", "off: a reply holds at most one tool call"
    )

    score: bool = option(
        False, "scoring", "", "score each reference as its prompt's continuation; with no "
        "references, each prompt as a text",
    )  # fmt: skip
    choices_field: str | None = option(
        None, "scoring", "NAME", "score each choice in this column, and answer with the likeliest"
    )
    teacher_top_k: Annotated[int, Field(ge=1, le=MAX_LOGPROBS)] | None = option(
        None, "scoring", "K", "with --score: write the K likeliest tokens at each position to "
        "teacher.parquet, for distillation",
    )  # fmt: skip
    score_temperature: Annotated[float, Field(ge=0.01, le=100)] = option(
        1.0, "scoring", "T", "divides each model's logits before a text is scored"
    )
    with_members: bool = option(
        False, "scoring", "", "also run each worker alone, in OUT/member-N, for the report"
    )

    protocol: str = option(
        "exact", "protocol", "NAME", "exact, renormalize, redistribute, dense, or file.py:Class"
    )
    uplink_k: list[str] = option(
        [], "protocol", "K", "the paper's K, as a count or a share such as 1%; one value, or one "
        f"per worker (default: {PAPER_K})",
    )  # fmt: skip
    uplink_dtype: Literal["float32", "float16"] = option(
        "float32", "protocol", "float32|float16", "the paper's probabilities on the wire"
    )
    audit_k: list[str] = option(
        [], "protocol", "K", "with dense or file.py:Class: measure compression's bias at each K"
    )
    reach: Annotated[float, Field(ge=1)] | None = option(
        None, "protocol", "X", "exact: send scores within this factor of the best "
        "(default: 5 per worker)",
    )  # fmt: skip
    cap: Positive = option(32, "protocol", "N", "exact: the most entries in a first answer")

    gamma: Annotated[int, Field(ge=0, le=MAX_GAMMA)] | Literal["auto"] = option(
        "auto", "speed", "N|auto", "draft length; 0 turns speculation off; auto means "
        f"{PAPER_GAMMA} for the paper's protocols",
    )  # fmt: skip
    batch_size: Annotated[int, Field(ge=1, le=4096)] | Literal["auto"] = option(
        "auto", "speed", "N|auto", "sequences in flight"
    )
    cache_tokens: Positive | None = option(
        None, "speed", "N", "tokens that each model's cache holds (default: from free memory)"
    )
    device: list[str] = option(
        ["auto"], "speed", "DEVICE", "auto (a GPU if there is one), cpu, cuda or cuda:N; one, or "
        "one for the draft and one per worker",
    )  # fmt: skip
    gpu_mode: Literal["auto", "plain", "fused", "graphs"] = option(
        "auto", "speed", "MODE", "for GPU ranks: plain (PyTorch alone), fused (kernels), graphs "
        "(those in CUDA graphs), or auto, the fastest that passes its check",
    )  # fmt: skip
    dtype: list[Literal["auto", "float32", "bfloat16", "float16", "int16", "int8"]] = option(
        ["auto"], "speed", "TYPE", "arithmetic: auto (on a CPU, int16 where it is faster), "
        "float32, bfloat16, float16, or on a CPU int16 or int8; one, or one for the draft and one "
        "per worker",
    )  # fmt: skip
    threads: Positive | None = option(
        None, "speed", "N", "per rank (default: the cores that the rank may use)"
    )

    timeout: Annotated[float, Field(gt=0, le=1e6)] = option(
        300.0, "job", "SECONDS", "end the job when a rank is silent for this long"
    )
    out: str | None = option(
        None, "job", "DIR", "the run's folder; an unfinished run resumes (default: runs/<time>)"
    )

    @property
    def is_exact(self) -> bool:
        return self.protocol == "exact"

    @property
    def is_scoring(self) -> bool:
        return self.score or self.choices_field is not None

    @property
    def is_custom(self) -> bool:
        return self.protocol not in PROTOCOLS

    @property
    def sites(self) -> dict[int, str]:
        """Each worker that is a site has its number here, with the site's name."""
        named = ((n, w) for n, w in enumerate(self.workers) if w.startswith(SITE_PREFIX))
        return {number: worker.removeprefix(SITE_PREFIX) for number, worker in named}

    @property
    def longest_draft(self) -> int:
        return AUTO_GAMMA if self.gamma == "auto" else self.gamma

    @property
    def shard_of(self) -> tuple[int, int]:
        index, count = (self.shard or "0/1").split("/")
        return int(index), int(count)

    def model_specs(self) -> list[ModelSpec]:
        """Returns the draft's spec, and then each worker's."""
        models = zip([self.draft, *self.workers], self.device, self.dtype, strict=True)
        return [
            ModelSpec(*model, self.gpu_mode, self.allow_pickle, is_audited=bool(self.audit_k))
            for model in models
        ]

    def documents_of(self, worker: int) -> str | None:
        path = self.documents[worker] if self.documents else "none"
        return None if path == "none" else path

    def worker_name(self, worker: int) -> str:
        """Messages count workers from 1, as --workers lists them."""
        return f"{self.workers[worker]} (worker {worker + 1})"

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        """Accepts a setting's fixed choices in any case. A name or a path keeps its case."""
        name = str(info.field_name)
        words = _FIXED_WORDS.get(name) or _words(cls.model_fields[name].annotation)
        if isinstance(value, bool) and "off" in words:
            return words[0] if value else "off"

        def lowered(item: Any) -> Any:
            is_word = isinstance(item, str) and (item.lower() in words or name == "device")
            return item.lower() if is_word else item

        return list(map(lowered, value)) if isinstance(value, list) else lowered(value)

    @model_validator(mode="after")
    def _check_and_complete(self) -> Self:
        self._complete_protocol()
        self._complete_weighting()
        self._complete_models()
        self._check_sites()
        self._check_prompts()
        self._check_scoring()
        self._check_constraints()
        return self

    def _refuse(self, names: list[str], reason: str) -> None:
        for name in names:
            if name in self.model_fields_set:
                raise InputError(f"{flag(name)} {reason}")

    def _complete_protocol(self) -> None:
        if self.is_custom and not re.fullmatch(r".+\.py:\w+", self.protocol):
            raise InputError(
                f"--protocol {self.protocol} is unknown. "
                f"Use {', '.join(PROTOCOLS)} or file.py:Class."
            )
        ignored = f"has no effect with --protocol {self.protocol}."
        if self.is_exact:
            self._refuse(["uplink_k", "uplink_dtype"], f"{ignored} Use --protocol redistribute.")
            self.temperature_on = self.temperature_on or "ensemble"
            self.reach = self.reach or 5.0 * len(self.workers)
        else:
            self._refuse(["reach", "cap"], f"{ignored} It belongs to --protocol exact.")
            if self.temperature_on == "ensemble":
                raise InputError(
                    f"--protocol {self.protocol} tempers the models. "
                    "--temperature-on ensemble needs --protocol exact."
                )
            self.temperature_on = "models"
            self.gamma = PAPER_GAMMA if self.gamma == "auto" else self.gamma
        if self.protocol == "dense":
            self._refuse(["uplink_k"], f"{ignored} To measure a K, use --audit-k.")
        auditable = self.protocol == "dense" or self.is_custom
        if self.audit_k and not (auditable and self.uplink_dtype == "float32"):
            raise InputError("--audit-k needs --protocol dense (or file.py:Class) in float32.")
        for name in ("uplink_k", "audit_k"):
            for k in getattr(self, name):
                if not re.fullmatch(r"\d+|\d*\.?\d+%", k) or not float(k.rstrip("%")):
                    raise InputError(f"{flag(name)} {k}: give a count from 1, or a share like 1%.")

    def _complete_weighting(self) -> None:
        if self.router is not None:
            self._refuse(["weights"], "and --router exclude each other.")
        if self.documents and len(self.documents) != len(self.workers):
            raise InputError(
                f"--documents has {len(self.documents)} values. Give {len(self.workers)}: one per "
                "worker, with none for a worker that has no documents."
            )
        has_documents = any(path != "none" for path in self.documents)
        if not has_documents:
            self._refuse(["passage_template", "embedding_model"], "needs --documents.")
        elif self.audit_k:
            raise InputError("--documents and --audit-k exclude each other.")
        if has_documents or not self.sites:  # A site says whether it has documents as it joins.
            self.weighting = self.weighting or ("prompt" if has_documents else "fixed")
        fields = re.findall(r"\{(\w+)\}", self.passage_template)
        if [name for name in fields if name != "source"] != ["passage", "question"]:
            raise InputError(
                "--passage-template needs {passage} and then {question}, once each, since a worker "
                "is weighted by the question's probability after its passage. The only other "
                "field is {source}."
            )

    def _complete_models(self) -> None:
        count = len(self.workers)
        self.weights = normalised(self.weights or [1.0] * count, count, self.combine, "--weights")
        if self.combine == "product" and not self.is_exact:
            raise InputError(f"--combine product needs --protocol exact, not {self.protocol}.")
        if self.unit == "byte" and not self.is_exact:
            raise InputError(f"--unit byte needs --protocol exact, not {self.protocol}.")
        for name in PER_WORKER_SETTINGS:
            if isinstance(values := getattr(self, name), list):
                if len(values) not in (1, count):
                    raise InputError(
                        f"{flag(name)} has {len(values)} values. Give 1, or {count}: one per "
                        "worker. Quote a text that has spaces."
                    )
                setattr(self, name, values if len(set(values)) > 1 else values[0])
        self.draft = self.draft or (DEFAULT_DRAFT if self.workers == DEFAULT_WORKERS else "none")
        if self.draft == "none" and not self.is_exact and (self.gamma or self.audit_k):
            raise InputError(
                f"--protocol {self.protocol} needs a draft. Add --draft MODEL, a small model."
            )
        for name, owners, wanted in [
            ("uplink_k", "one per worker", count),
            ("device", "the draft's, then one per worker", count + 1),
            ("dtype", "the draft's, then one per worker", count + 1),
        ]:
            values = getattr(self, name)
            if len(values) == 1:
                setattr(self, name, values * wanted)
            elif len(values) != wanted and (values or name != "uplink_k"):
                raise InputError(
                    f"{flag(name)} has {len(values)} values. Give 1, or {wanted}: {owners}."
                )
        for device in self.device:
            if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
                raise InputError(f"--device {device} is unknown. Use auto, cpu, cuda or cuda:N.")
        if self.gpu_mode not in ("auto", "plain") and set(self.device) == {"cpu"}:
            raise InputError(f"--gpu-mode {self.gpu_mode} needs --device cuda on some rank.")

    def _check_sites(self) -> None:
        if not (sites := self.sites):
            if self.federation is not None or self.min_workers:
                self._refuse(["federation", "min_workers"], "needs a site:NAME in --workers.")
            return
        if not self.federation:
            raise InputError("A site:NAME in --workers needs --federation DIR.")
        if len(set(sites.values())) < len(sites):
            raise InputError("--workers names a site twice. Use --weights to give it more say.")
        if not self.is_exact:
            raise InputError(f"Sites need --protocol exact, not {self.protocol}.")
        if any(map(self.documents_of, sites)):
            raise InputError("A site chooses its documents itself. Give it none in --documents.")
        if (self.min_workers or 0) > len(self.workers):
            raise InputError(f"--min-workers is above the {len(self.workers)} in --workers.")

    def _check_scoring(self) -> None:
        if self.with_members and self.audit_k:
            raise InputError("--with-members and --audit-k exclude each other.")
        if self.score and self.choices_field:
            raise InputError("--score and --choices-field exclude each other.")
        if not self.score:
            self._refuse(["teacher_top_k"], "needs --score.")
        if not self.is_scoring:
            self._refuse(["score_temperature"], "needs --score or --choices-field.")
        else:
            self._refuse(generation_settings(), "has no effect on scoring.")
            if not self.is_exact:
                raise InputError(f"Scoring is always exact. Drop --protocol {self.protocol}.")

    def _check_constraints(self) -> None:
        given = [flag(name) for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} exclude each other.")
        if given and not self.is_exact:
            raise InputError(f"{given[0]} needs --protocol exact, not {self.protocol}.")

    def _check_prompts(self) -> None:
        if sum(map(bool, (self.prompts, self.prompt, self.dataset))) > 1:
            raise InputError("Give only one of --prompts, --prompt and --dataset.")
        for name in (
            "prompts",
            "dataset",
            "references",
            "template_file",
            "out",
            "documents",
            "router",
        ):
            if "" in listed(getattr(self, name)):  # An unset shell variable is the usual cause.
                raise InputError(f"{flag(name)} is empty.")
        if not self.dataset:
            self._refuse(["subset", "split"], "needs --dataset.")
        if not self.prompts:
            self._refuse(["format"], "needs --prompts.")
        if self.template_file:
            self._refuse(["template"], "and --template-file exclude each other.")
        if any(r"\n" in template for template in listed(self.template)):
            raise InputError(
                r"--template holds \n, which would reach the models as a backslash and an n. "
                "Write the template in a file and pass --template-file."
            )
        if self.shard is not None:
            if not re.fullmatch(r"\d+/\d+", self.shard) or self.shard_of[0] >= self.shard_of[1]:
                raise InputError(f"--shard {self.shard}: use I/N with I from 0 to N - 1.")
            if not self.out:
                raise InputError("--shard needs --out, the folder that all shards share.")


def group_of(name: str) -> str:
    return cast(dict[str, str], Settings.model_fields[name].json_schema_extra)["group"]


def _words(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in _words(part)]


def generation_settings() -> list[str]:
    sampling = (name for name in Settings.model_fields if group_of(name) == "sampling")
    return [name for name in sampling if name not in ("logprobs", "temperature_on")]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def for_worker(value: PerWorker | None, worker: int) -> str | None:
    return value[worker] if isinstance(value, list) else value


def normalised(weights: list[float], workers: int, combine: str, name: str) -> list[float]:
    if len(weights) != workers:
        raise InputError(f"{name} has {len(weights)} values for {workers} workers.")
    if min(weights) < 0 and combine != "product":
        raise InputError(f"{name} has a negative value, which needs --combine product.")
    if not any(weights):
        raise InputError(f"{name} are all zero. At least one must be positive.")
    weights = [weight / max(map(abs, weights)) for weight in weights]
    if sum(weights) < 1e-9:
        raise InputError(f"{name} must have a positive sum, since they are scaled to sum to 1.")
    return [weight / sum(weights) for weight in weights]


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Returns the first bad setting's name, and a text that gives its value and its fault."""
    problem = error.errors()[0]
    reason = problem["msg"].replace("Input should", "should").removeprefix("Value error, ")
    value = re.sub(r"\n\s*", " ", str(problem["input"])[:200])  # A file's lines become one.
    return str(problem["loc"][0]), f"{value}: {reason}."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_k(k: str, vocabulary_size: int, name: str) -> int:
    count = max(1, round(float(k[:-1]) / 100 * vocabulary_size)) if k.endswith("%") else int(k)
    if count > vocabulary_size:
        raise InputError(f"{flag(name)} {k} is above the vocabulary's {vocabulary_size} tokens.")
    return count
