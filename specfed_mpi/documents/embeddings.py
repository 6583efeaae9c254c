"""Searches passages by their meaning, with a model in the layout of Sentence Transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from specfed_mpi.documents.passages import PassageStore
from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints.files import ModelFiles, locate, reading

_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_USAGE = "config_sentence_transformers.json"
_MORE_FILES = [_MODULES, _LIMITS, _USAGE, "*Pooling/config.json", "vocab.txt", "*.model"]
_MOST_TOKENS = 2048  # for a model that states no limit; no passage has more


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return positions @ states / positions.sum()


# Each function turns states of shape [tokens, width] into a vector of shape [width].
_POOLINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}
_POOLING_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}


def _json_at(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """A configuration names its modes, or has a flag for each mode."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    return [m for m in _POOLINGS if config.get(f"pooling_mode_{_POOLING_FLAGS.get(m, m)}")]


def _safe_weights(files: ModelFiles) -> list[Path]:
    try:
        return files.fetch_weights(allow_pickle=False)
    except InputError:  # Its message suggests --allow-pickle, which does not apply here.
        raise InputError(
            f"The embedding model {files.name} needs its weights as safetensors, and they are "
            "missing. Use a model that has them; if the hub is off, download them first."
        ) from None


class EmbeddingSearch:
    def __init__(self, model: str) -> None:
        with reading(model, "files"):
            files = locate(model)
            if files.commit:
                snapshot_download(files.name, revision=files.commit, allow_patterns=_MORE_FILES)
            settings = self._read_settings(model, files.folder)
            revision = files.revision(_safe_weights(files))
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                files.folder, trust_remote_code=False
            )
            self._model, loading = AutoModel.from_pretrained(
                files.folder,
                trust_remote_code=False,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        # transformers fills missing weights with random numbers. BERT's pooler is never used here.
        if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
            raise InputError(f"The embedding model {model} lacks the weights {missing[0]}.")
        self._max_tokens = settings[_LIMITS].get("max_seq_length") or min(
            self._tokenizer.model_max_length,
            getattr(self._model.config, "max_position_embeddings", _MOST_TOKENS),
        )
        self.method = f"embeddings {revision} {json.dumps(settings, sort_keys=True)}"

    def _read_settings(self, model: str, folder: Path) -> dict[str, Any]:
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in _json_at(folder / _MODULES)}
        pooling = _json_at(folder / modules.get("Pooling", "1_Pooling") / "config.json")
        limits, usage = _json_at(folder / _LIMITS), _json_at(folder / _USAGE)
        self._modes = _pooling_modes(pooling)
        if not self._modes:
            raise InputError(
                f"{model} does not say how to pool its tokens, so it is not an embedding model. "
                "Use one made for Sentence Transformers, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        similarity = usage.get("similarity_fn_name") or "cosine"
        unsupported = {*modules} - {"Transformer", "Pooling", "Normalize"}
        unsupported |= {*self._modes} - {*_POOLINGS} | {similarity} - {"cosine", "dot"}
        if not pooling.get("include_prompt", True):
            unsupported.add("include_prompt=false")
        if unsupported:
            raise InputError(
                f"The embedding model {model} needs {', '.join(sorted(unsupported))}, which is not "
                "supported. Use a model that only pools and normalises its tokens' states."
            )
        self._is_normalised = similarity == "cosine" or "Normalize" in modules
        self._lowers_case = limits.get("do_lower_case", False)
        prompts = usage.get("prompts") or {}
        default = prompts.get(usage.get("default_prompt_name"), "")
        self._question_prefix = prompts.get("query") or default
        self._passage_prefix = prompts.get("document") or prompts.get("passage") or default
        return {_MODULES: modules, "pooling": pooling, _LIMITS: limits, _USAGE: usage}

    @torch.inference_mode()
    def _embed(self, text: str) -> NDArray[np.float32]:
        """Returns [windows, width]. A text over the model's limit is read in several windows.

        Each window has a pass of its own, so that its vector does not depend on a batch's padding.
        """
        windows = self._tokenizer(
            text.lower() if self._lowers_case else text,
            truncation=True,
            max_length=self._max_tokens,
            stride=self._max_tokens // 4,
            return_overflowing_tokens=True,
        )["input_ids"]
        vectors = []
        for window in windows:
            tokens = torch.tensor([window])
            states = self._model(tokens, attention_mask=torch.ones_like(tokens)).last_hidden_state
            vectors.append(torch.cat([_POOLINGS[mode](states[0]) for mode in self._modes]))
        stacked = torch.stack(vectors)
        return (torch.nn.functional.normalize(stacked) if self._is_normalised else stacked).numpy()

    def build(
        self, passages: PassageStore, earlier: Path | None, entry: Path, progress: ProgressLines
    ) -> None:
        """A passage that the earlier index holds keeps its vectors."""
        known: dict[str, NDArray[np.float32]] = {}
        if earlier:
            self.load(earlier)
            blocks = np.split(self._vectors, np.flatnonzero(np.diff(self._passage_numbers)) + 1)
            known = dict(zip(_json_at(earlier / "hashes.json"), blocks, strict=True))
        hashes = []
        for text in passages.texts(progress, "Embedded {} of {} passages"):
            hashes.append(xxhash.xxh3_128_hexdigest(text.encode()))
            if hashes[-1] not in known:
                known[hashes[-1]] = self._embed(self._passage_prefix + text)
        blocks = [known[text_hash] for text_hash in hashes]
        np.save(entry / "vectors.npy", np.concatenate(blocks))
        np.save(entry / "passages.npy", np.repeat(np.arange(len(blocks)), list(map(len, blocks))))
        (entry / "hashes.json").write_text(json.dumps(hashes))

    def load(self, entry: Path) -> None:
        self._vectors = np.load(entry / "vectors.npy")  # [windows, width]
        self._passage_numbers = np.load(entry / "passages.npy")  # [windows]

    def best(self, question: str) -> int | None:
        if not question.strip():
            return None
        vector = self._embed(self._question_prefix + question).mean(0)
        # Unlike BLAS, einsum rounds every row alike, so equal passages tie and the first one wins.
        return int(self._passage_numbers[np.einsum("ij,j->i", self._vectors, vector).argmax()])
