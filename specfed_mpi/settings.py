"""Every setting, defined once: for the flags, TOML files, validation and the run's record."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from specfed_mpi.errors import InputError

DEFAULT_WORKERS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOSSY_PROTOCOLS = ("renormalize", "redistribute")
PROTOCOLS = ("exact", "dense", *LOSSY_PROTOCOLS)
PAPER_GAMMA = 4
PAPER_K = 320
MAX_GAMMA = 64

# Settings that cannot change a token, so a resumed run or another shard may differ in them.
SPEED_SETTINGS = {
    "batch_size", "cache_tokens", "device", "gpu_mode", "threads", "timeout", "allow_pickle"
}  # fmt: skip
EXACT_SPEED_SETTINGS = {"draft", "gamma", "reach", "cap"}

Positive = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]


def option(default: Any, group: str, value: str, description: str) -> Any:
    return Field(default, title=value, description=description, json_schema_extra={"group": group})


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    workers: Annotated[list[str], Field(min_length=1)] = option(
        DEFAULT_WORKERS, "models", "MODEL", "hub names or folders, one per rank from 1; "
        "NAME@REVISION pins a hub model (default: SmolLM2-360M-Instruct, SmolLM2-1.7B-Instruct)",
    )  # fmt: skip
    weights: list[Annotated[float, Field(ge=0)]] = option(
        [], "models", "W", "one per worker; normalised (default: equal)"
    )
    draft: str = option(
        "", "models", "MODEL", "the draft model, or none (default: SmolLM2-135M-Instruct "
        "with the default workers)",
    )  # fmt: skip
    allow_pickle: bool = option(
        False, "models", "", "load hub weights that exist only as a pickled .bin file"
    )

    prompts: str | None = option(
        None, "prompts", "FILE", ".txt (one a line), .jsonl, .json, .csv, .tsv or .parquet, "
        "also gzipped (default: a few built-in prompts)",
    )  # fmt: skip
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
    template: str = option(
        "{prompt}", "prompts", "TEXT", "wraps each prompt; other {columns} work too"
    )
    template_file: str | None = option(None, "prompts", "FILE", "a template of several lines")
    system: str | None = option(None, "prompts", "TEXT", "a system message for every prompt")
    reference_field: str | None = option(None, "prompts", "NAME", "the expected answer's column")
    references: str | None = option(None, "prompts", "FILE", "expected answers, one per prompt")
    encoding: str = option(
        "utf-8", "prompts", "NAME", "of the prompt, reference and template files"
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
    shuffle: Seed | None = option(None, "prompts", "SEED", "shuffle, before --limit")
    limit: Positive | None = option(None, "prompts", "N", "take N prompts, before --shard")
    shard: str | None = option(
        None, "prompts", "I/N", "take every Nth prompt, from I = 0, and write to OUT/shard-I"
    )

    samples: Positive = option(1, "sampling", "N", "generations per prompt")
    max_new_tokens: Positive = option(512, "sampling", "N", "the longest generation")
    stop: list[Annotated[str, Field(min_length=1)]] = option(
        [], "sampling", "TEXT", r"end a generation at this text; \n and \t mean newline and tab"
    )
    temperature: Annotated[float, Field(ge=0, le=10)] = option(1.0, "sampling", "T", "0 is greedy")
    temperature_on: Literal["ensemble", "models"] | None = option(
        None, "sampling", "ensemble|models", "temper the average or each model (default: "
        "ensemble for exact; the other protocols always temper the models)",
    )  # fmt: skip
    top_k: Annotated[int, Field(ge=0)] | None = option(
        None, "sampling", "N", "keep each model's N likeliest tokens; the paper's K is --uplink-k"
    )
    top_p: Annotated[Share, Field(gt=0)] | None = option(
        None, "sampling", "P", "keep each model's likeliest tokens up to this mass"
    )
    min_p: Share | None = option(
        None, "sampling", "P", "keep tokens at least P times as likely as the model's best"
    )
    seed: Seed = option(0, "sampling", "N", "fixes every random draw")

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
        ["auto"], "speed", "DEVICE", "auto (the CPU), cpu, cuda or cuda:N; one, or one per rank"
    )
    gpu_mode: Literal["plain", "fused", "graphs"] = option(
        "plain", "speed", "plain|fused|graphs", "for cuda ranks: PyTorch alone, fused kernels, "
        "or those in CUDA graphs",
    )  # fmt: skip
    dtype: list[Literal["auto", "float32", "bfloat16", "float16"]] = option(
        ["auto"], "speed", "TYPE", "arithmetic: auto (float32 on a CPU), float32, bfloat16 or "
        "float16; one, or one per rank",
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
    def is_custom(self) -> bool:
        return self.protocol not in PROTOCOLS

    @property
    def shard_of(self) -> tuple[int, int]:
        index, count = (self.shard or "0/1").split("/")
        return int(index), int(count)

    @model_validator(mode="after")
    def _check_and_complete(self) -> Self:
        self._complete_protocol()
        self._complete_models()
        self._check_prompts()
        self.stop = [text.replace(r"\n", "\n").replace(r"\t", "\t") for text in self.stop]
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

    def _complete_models(self) -> None:
        count = len(self.workers)
        weights = self.weights or [1.0] * count
        if len(weights) != count:
            raise InputError(f"--weights has {len(weights)} values for {count} workers.")
        if not max(weights):
            raise InputError("--weights are all zero. At least one must be positive.")
        weights = [weight / max(weights) for weight in weights]
        self.weights = [weight / sum(weights) for weight in weights]
        self.draft = self.draft or (DEFAULT_DRAFT if self.workers == DEFAULT_WORKERS else "none")
        if self.draft == "none" and not self.is_exact and (self.gamma or self.audit_k):
            raise InputError(
                f"--protocol {self.protocol} needs a draft. Add --draft MODEL, a small model "
                "with the workers' tokenizer."
            )
        for name, owner, wanted in [
            ("uplink_k", "worker", count),
            ("device", "rank", count + 1),
            ("dtype", "rank", count + 1),
        ]:
            values = getattr(self, name)
            if len(values) == 1:
                setattr(self, name, values * wanted)
            elif len(values) != wanted and (values or owner == "rank"):
                raise InputError(
                    f"{flag(name)} has {len(values)} values. Give 1, or {wanted}: one per {owner}."
                )
        for device in self.device:
            if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
                raise InputError(f"--device {device} is unknown. Use auto, cpu, cuda or cuda:N.")
        if self.gpu_mode != "plain" and not any("cuda" in device for device in self.device):
            raise InputError(f"--gpu-mode {self.gpu_mode} needs --device cuda on some rank.")

    def _check_prompts(self) -> None:
        if sum(map(bool, (self.prompts, self.prompt, self.dataset))) > 1:
            raise InputError("Give only one of --prompts, --prompt and --dataset.")
        for name in ("prompts", "dataset", "references", "template_file", "out"):
            if getattr(self, name) == "":  # usually an unset shell variable
                raise InputError(f"{flag(name)} is empty.")
        if not self.dataset:
            self._refuse(["subset", "split"], "needs --dataset.")
        if self.template_file:
            self._refuse(["template"], "and --template-file exclude each other.")
        if r"\n" in self.template:
            raise InputError(
                r"--template holds \n, which would reach the models as a backslash and an n. "
                "Write the template in a file and pass --template-file."
            )
        if self.shard is not None:
            if not re.fullmatch(r"\d+/\d+", self.shard) or self.shard_of[0] >= self.shard_of[1]:
                raise InputError(f"--shard {self.shard}: use I/N with I from 0 to N - 1.")
            if not self.out:
                raise InputError("--shard needs --out, the folder that all shards share.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_k(k: str, vocabulary_size: int, name: str) -> int:
    count = max(1, round(float(k[:-1]) / 100 * vocabulary_size)) if k.endswith("%") else int(k)
    if count > vocabulary_size:
        raise InputError(f"{flag(name)} {k} is above the vocabulary's {vocabulary_size} tokens.")
    return count
