"""Models load and run when the libraries take the branches that they keep for CUDA."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import architectures
import pytest
import tiny
import torch
from gguf_files import LFM2, LFM2_KEYS, write_gguf
from peft import LoraConfig, get_peft_model
from runners import exercise, load
from transformers import AutoModelForCausalLM
from transformers.integrations import moe


def test_no_kernel_is_asked_of_the_hub_on_cuda(tmp_path):
    families = ("llama", "gemma3_text", "gpt2", "mixtral")
    models = [tiny.save(tmp_path / family, tiny.build(family)) for family in families]
    config = tmp_path / "mixtral/config.json"
    named = {"attn_implementation": "kernels-community/flash-attn2"}
    named |= {"experts_implementation": "sonicmoe"}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    models.append(architectures.save("rwkv", tmp_path / "rwkv"))
    base = AutoModelForCausalLM.from_pretrained(models[0])
    get_peft_model(base, LoraConfig()).save_pretrained(tmp_path / "adapter")
    models.append(tmp_path / "adapter")  # PEFT imports bitsandbytes, which asks for a kernel.
    # transformers' newer GGUF reader, which reads LFM2, asks for kernels on every device.
    models.append(write_gguf(tmp_path / "lfm2.gguf", tiny.of_type("lfm2", **LFM2), LFM2_KEYS))
    script = subprocess.run(
        [sys.executable, Path(__file__).with_name("pretend_cuda.py"), *models],
        env=os.environ | {"USE_HUB_KERNELS": "YES", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert script.returncode == 0, script.stderr
    by_transformers, by_us = json.loads(script.stdout)
    assert len(by_transformers) >= 3 and not by_us
    assert "kernel" not in script.stderr


@pytest.mark.parametrize("product", ["batched_mm", "grouped_mm"])
def test_both_products_that_experts_take_on_a_gpu(tmp_path, monkeypatch, product):
    name = tiny.save(tmp_path, tiny.build("mixtral"))
    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="eager")
    model.requires_grad_(False)
    choose = Mock(return_value=product)
    monkeypatch.setattr(moe, "get_best_experts_implementation", choose)
    runner = load(name, mode="plain", route="plain")
    exercise(runner, lambda tokens: model(torch.tensor([tokens])).logits[0], rounds=1)
    assert choose.called
