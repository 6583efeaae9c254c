"""Workers on one base model share its weights and its passes, and each gives PEFT's logits."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import architectures
import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from runners import only_route
from safetensors.torch import load_file, save_file
from test_gpu import device, unchecked  # noqa: F401
from transformers import AutoModelForCausalLM

from specfed_mpi.errors import InputError
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes import lora
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.sharing import sharing_key
from specfed_mpi.models.spec import ModelSpec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = tuple(random.Random(0).choices(range(3, 290), k=35))


def read_base(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def save_adapter(folder, base, targets="all-linear", seed=0, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options
    config = LoraConfig(target_modules=targets, **options)
    get_peft_model(read_base(base), config).save_pretrained(folder)
    return str(folder)


@cache
def peft_model(name):
    config = Path(name, "adapter_config.json")
    if not config.exists():
        return read_base(name)
    base = json.loads(config.read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(read_base(base), name)


@cache
@torch.no_grad()
def peft_logits(name, tokens):
    return peft_model(name)(torch.tensor([tokens])).logits[0]


def load_together(names, mode=None, **options):
    model = LocalModel(*(ModelSpec(name, **{"device": "cpu"} | options) for name in names))
    model._mode = mode or model._mode
    model.fetch()
    return model, model.load()


def converse(model, prompt=PROMPT):
    """Every worker reads the same prompt, branches, and rolls back, all in the same passes.

    Returns each worker's texts, and the logits [texts, head size] after them.
    """
    runner, slots = model.runner(None, 40, 40), range(len(model.adapters))
    for slot in slots:
        runner.cache.admit(slot, prompt, model.adapters[slot])
    rounds, logits = [[()], [(5, 6), (5, 7)], [(5, 8, 9)]], []
    for continuations in rounds:
        feeds = [Feed(slot, tokens, 1) for tokens in continuations for slot in slots]
        logits += runner.logits(feeds).cpu().split(len(slots))
    texts = [prompt + tokens for continuations in rounds for tokens in continuations]
    return texts, torch.stack(logits, 1)


def assert_equals_peft(names, model, tolerance=2e-4, prompt=PROMPT):
    texts, logits = converse(model, prompt)
    wanted = torch.stack([torch.stack([peft_logits(n, t)[-1] for t in texts]) for n in names])
    torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=0)
    assert (wanted[0] - wanted[1]).abs().max() > 2 * tolerance


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Three LoRAs that differ in their layers, ranks and scales, and their bare base."""
    folder = tmp_path_factory.mktemp("workers")
    base = tiny.save(folder / "base", tiny.build(attention_bias=True), dtype=torch.bfloat16)
    patterns = {"rank_pattern": {"v_proj": 9}, "alpha_pattern": {"q_proj": 5}, "use_rslora": True}
    return [
        save_adapter(folder / "all", base, lora_alpha=8),
        base,
        save_adapter(folder / "few", base, ["q_proj", "v_proj"], 1, r=3, **patterns),
        save_adapter(folder / "last", base, ["up_proj", "down_proj"], 2, layers_to_transform=[1]),
    ]


@pytest.mark.parametrize(
    "route", ["short", "paged", "plain", "padded", "unpadded", "own cache", "uncached"]
)
def test_each_route_gives_pefts_logits(workers, route, monkeypatch):
    only_route(monkeypatch, route)
    assert_equals_peft(workers, load_together(workers)[0])


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("auto", 2e-4), ("int16", 0.02), ("int8", 0.6)],
)
def test_sharing_changes_no_bit_of_a_workers_logits(workers, dtype, tolerance):
    shared, _ = load_together(workers, dtype=dtype)
    assert_equals_peft(workers, shared, tolerance)
    for name, logits in zip(workers[:3], converse(shared)[1], strict=False):
        assert torch.equal(converse(load_together([name], dtype=dtype)[0])[1][0], logits)


def test_float16_on_a_cpu(workers):
    assert_equals_peft(workers, load_together(workers, dtype="float16")[0], 0.08)


def test_graphs_follow_each_rows_adapter(workers, device, unchecked):  # noqa: F811
    model, _ = load_together(workers[:2], "graphs", device=device, dtype="float32")
    assert model.route.name == "graphs"
    assert_equals_peft(workers[:2], model, prompt=PROMPT[:2])


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("gpt2", ["c_attn", "c_proj"]), ("qwen3_5_text", "all-linear"), ("qwen2_moe", ["q_proj"])],
)
def test_other_architectures_and_their_states(model_type, targets, tmp_path):
    base = architectures.save(model_type, tmp_path / "base")
    names = [save_adapter(tmp_path / str(seed), base, targets, seed) for seed in range(2)] * 2
    model, footprint = load_together(names)
    assert (model.route.name, footprint.notes) == ("paged", ())
    assert_equals_peft(names, model, 1e-3)


def test_a_layer_that_reads_other_rows_makes_the_group_step_down(workers, monkeypatch):
    """Each token reaches the adapted layer twice, as it might reach one of several experts."""
    mlp = type(peft_model(workers[1]).model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda m, x: forward(m, torch.cat([x, x]))[: len(x)])
    model, _ = load_together(workers, "plain", dtype="float32")
    assert model.route.name == "unpadded"
    assert_equals_peft(workers, model)


def test_the_base_is_held_once_and_a_prefix_serves_only_its_adapter(workers):
    names = [*workers, workers[0] + "/../all"]
    model, footprint = load_together(names)
    assert model.adapters == [0, 1, 2, 3, 0]
    assert [card.name for card in model.cards] == names
    alone = [LocalModel(ModelSpec(name, "cpu")).fetch() for name in names]
    assert model.revisions == [estimate.revision for estimate in alone]
    factors = sum(Path(name, "adapter_model.safetensors").stat().st_size for name in names[::2][:2])
    assert 0 < footprint.weight_bytes - alone[1].weight_bytes < 2 * factors
    runner, rows = model.runner(None, 40, 0), []
    for slot, adapter in enumerate(model.adapters):
        runner.cache.admit(slot, PROMPT, adapter)
        runner.logits([Feed(slot, (), 1)])
        runner.cache.release(slot)
        rows.append(runner.rows_computed - sum(rows))
    assert rows == [len(PROMPT)] * 4 + [1]


def test_pieces_of_a_prompt_are_read_with_its_adapter(workers):
    runner, prompt = load_together(workers)[0].runner(None, 40, 0), PROMPT * 2
    for slot in (0, 2):
        while runner.read_prompt_piece(slot, prompt, 32, adapter=slot):
            pass
        runner.cache.admit(slot, prompt, slot)
    logits = runner.logits([Feed(0, (), 1), Feed(2, (), 1)])
    wanted = torch.stack([peft_logits(workers[slot], prompt)[-1] for slot in (0, 2)])
    torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)
    assert runner.rows_computed == 2 * len(prompt)


@pytest.mark.parametrize("uses_kernel", [True, False])
def test_an_overflow_in_one_adapter_reaches_no_other_row(uses_kernel):
    huge, small = (torch.full((2, 8), number) for number in (3e38, 0.5))
    update = lora.Update([(huge, small), None, (small, small)], torch.float32, torch.device("cpu"))
    out = torch.zeros(3, 8)
    lora.RowAdapters(torch.arange(3), uses_kernel).add(update, out, torch.ones(3, 8))
    assert not out[0].isfinite().any() and out[1:].tolist() == [[0] * 8, [4] * 8]


def test_a_damaged_adapter_is_refused_by_name(workers, tmp_path):
    path = shutil.copytree(workers[0], tmp_path / "damaged") / "adapter_model.safetensors"
    weights = load_file(path)
    save_file(weights | {min(weights): weights[min(weights)] * torch.nan}, path)
    with pytest.raises(InputError, match="damaged has NaN"):
        load_together([workers[0], str(path.parent), workers[2]])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"Cannot read .*damaged"):
        sharing_key(ModelSpec(str(path.parent)))


def test_only_plain_loras_have_their_bases_key(workers, zoo, tmp_path):
    base = workers[1]
    (key,) = {sharing_key(ModelSpec(name)) for name in workers}
    ia3 = IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False)
    get_peft_model(read_base(base), ia3).save_pretrained(tmp_path / "ia3")
    apart = [
        save_adapter(tmp_path / "dora", base, use_dora=True),
        save_adapter(tmp_path / "saved", base, modules_to_save=["norm"]),
        save_adapter(tmp_path / "head", base, ["lm_head"]),
        save_adapter(tmp_path / "bias", base, ["q_proj"], bias="lora_only"),
        save_adapter(tmp_path / "pissa", base, init_lora_weights="pissa"),
        str(tmp_path / "ia3"),
        zoo.draft,
    ]
    specs = [*map(ModelSpec, apart), replace(ModelSpec(base), dtype="int8")]
    assert len({key, *map(sharing_key, specs)}) == 1 + len(specs)
    with pytest.raises(InputError, match="cannot share"):
        load_together([base, apart[0]])
    twice, _ = load_together([apart[0]] * 2)
    texts, logits = converse(twice)
    assert twice.adapters == [0, 0]
    torch.testing.assert_close(logits[1, 0], peft_logits(apart[0], texts[0])[-1], atol=2e-4, rtol=0)


def test_the_key_needs_no_pytorch(workers):
    script = (
        "import sys; from specfed_mpi.models.sharing import ModelSpec, sharing_key;"
        "print(sharing_key(ModelSpec(sys.argv[1])), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, workers[0]], capture_output=True)
    assert result.stdout.decode() == f"{sharing_key(ModelSpec(workers[1]))} False\n", result.stderr
