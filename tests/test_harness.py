"""The real lm-evaluation-harness, on local task files."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import harness_tasks
import lm_eval
import numpy as np
import oracle
import pytest
import tiny
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import set_torch_seed
from peft import LoraConfig, get_peft_model
from runners import card_of
from tokenizers import processors

from specfed_mpi import Ensemble
from specfed_mpi.errors import InputError
from specfed_mpi.library.harness_arguments import ensemble_keywords
from specfed_mpi.library.harness_model import HarnessModel


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context is shorter than some texts, and its template ends in white space."""
    tokenizer = tiny.byte_tokenizer(tiny.TEMPLATE.replace("[assistant]", "[assistant] "))
    return tiny.save(
        tmp_path_factory.mktemp("model"), tiny.build(max_position_embeddings=128), tokenizer
    )


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """It adds no start token, drops a first space, and takes no system message, as Gemma 2."""
    tokenizer = tiny.word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ messages[0].content }}{% if enable_thinking %} a{% endif %}"
    )
    model = tiny.build(vocab_size=8, initializer_range=0.5)
    head = model.lm_head.weight.data
    head[0], head[1] = head[1].clone(), 0.2 * head[0]  # It writes <s> often, and ends seldom.
    return tiny.save(tmp_path_factory.mktemp("wordy"), model, tokenizer)


@pytest.fixture
def jobs(world, tmp_path):
    class Jobs:
        """Answers an `Ensemble`'s calls with jobs in this process, which spares starting ranks."""

        unit = "token"

        def __init__(self, *workers):
            self._workers = list(workers)

        def tokenizers(self):
            return [(card.tokenizer, card.context) for card in map(card_of, self._workers)]

        def generate(self, rows, **options):
            (path := tmp_path / "rows.json").write_text(json.dumps(rows))
            self.sent, self.last = rows, world.run(workers=self._workers, prompts=path, **options)
            return [SimpleNamespace(**{"error": None} | row) for row in self.last.rows]

        def score(self, rows):
            return self.generate(rows, score=True)

    return Jobs


def hf(model, **arguments):
    return HFLM(pretrained=model, device="cpu", dtype="float32", **arguments)


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return folder, harness_tasks.write(folder)


def answers(backend, tasks, **options):
    manager = TaskManager(include_path=str(tasks[0]), include_defaults=False)
    names = ["pick", "tail", "roll", "write"]
    results = lm_eval.simple_evaluate(
        backend, tasks=names, task_manager=manager, bootstrap_iters=0, **options
    )
    return {
        name: [row["filtered_resps"] for row in rows] for name, rows in results["samples"].items()
    }


def assert_same(ours, theirs):
    assert ours["write"] == theirs["write"] and any(text for (text,) in ours["write"])
    for name in ("pick", "tail", "roll"):
        assert np.array(ours[name], float) == pytest.approx(np.array(theirs[name], float), rel=1e-5)


def test_one_worker_scores_as_the_hf_backend_does(model, tasks, jobs):
    ours, theirs = HarnessModel(jobs(model)), hf(model)
    for options in ({}, {"apply_chat_template": True, "system_instruction": "Be brief."}):
        assert_same(answers(ours, tasks, **options), answers(theirs, tasks, **options))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"add_bos_token": True},
        {"think_end_token": "b", "enable_thinking": True},
        {"think_end_token": "3", "enable_thinking": False},
    ],
    ids=str,
)
def test_generations_are_decoded_as_the_hf_backend_does(wordy, jobs, arguments):
    ours, theirs = HarnessModel(jobs(wordy), **arguments), hf(wordy, **arguments)
    chat = [{"role": "system", "content": "e"}, {"role": "user", "content": "c d"}]
    with pytest.warns(UserWarning, match="no system message"):
        rendered = ours.apply_chat_template(chat)
    assert rendered == theirs.apply_chat_template(chat)
    assert rendered == ("c d a" if arguments.get("enable_thinking") else "c d")
    contexts = [rendered, *"abcdef", "a b", "f e", "d d c"]
    stops = [[], ["f"]] if "think_end_token" in arguments else [[], ["f"], [" c"]]
    asked = requests(*((c, {"until": u, "max_gen_toks": 8}) for c in contexts for u in stops))
    texts = ours.generate_until(asked)
    assert texts == theirs.generate_until(asked) and len(set(texts)) > 2
    if not arguments:  # The ensemble's own text has what the hf backend drops.
        kept = [row["text"] for row in ours._ensemble.last.rows]
        assert any("<s>" in text for text in kept) and any(text[:1] == " " for text in kept)


def test_add_bos_token_overrides_the_tokenizer(model, wordy, jobs):
    for name, adds in [(model, False), (wordy, True)]:
        asked = requests(("a b", " c"))
        ((ours, _),) = HarnessModel(jobs(name), add_bos_token=adds).loglikelihood(asked)
        assert ours == pytest.approx(hf(name, add_bos_token=adds).loglikelihood(asked)[0][0], 1e-5)
        assert ours != pytest.approx(HarnessModel(jobs(name)).loglikelihood(asked)[0][0], 1e-3)


def test_samples_follow_the_harnesss_seed_and_repeats_differ(model, jobs):
    def samples(of_harness, **options):
        set_torch_seed(of_harness)
        options |= {"do_sample": True, "temperature": 1, "max_gen_toks": 6}
        return backend.generate_until(requests(*[("the fox", options)] * 3))

    backend = HarnessModel(jobs(model))
    first, named = samples(1), samples(1, seed=5)
    assert len({*first, *samples(2), *named}) == 9
    assert (first, named) == (samples(1), samples(2, seed=5))


def test_the_cache_keeps_the_work_of_a_run_that_stops(model, jobs, tmp_path, monkeypatch):
    ensemble, sizes = jobs(model), []

    def score(rows, score=ensemble.score):
        sizes.append(len(rows))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return score(rows)

    asked = requests(*((f"{number} the", " fox") for number in range(20)))
    wanted = HarnessModel(ensemble).loglikelihood(asked)
    monkeypatch.setattr(ensemble, "score", score)
    cached = CachingLM(HarnessModel(ensemble), str(tmp_path / "cache.db"))
    with pytest.raises(KeyboardInterrupt):
        cached.loglikelihood(asked)
    assert np.array(cached.loglikelihood(asked)) == pytest.approx(np.array(wanted), abs=1e-4)
    assert sizes == [16, 4, 4]


def test_an_adapter_applies_to_pretrained_whatever_base_it_names(
    model, jobs, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny.build(), config)
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "gone")
    adapted.save_pretrained(adapter := str(tmp_path / "adapter"), save_embedding_layers=False)
    arguments = {"pretrained": model, "peft": f"{adapter}+none", "revision": "main"}
    workers = ensemble_keywords(arguments)["workers"]
    assert workers[1] == model and workers == ensemble_keywords(arguments)["workers"]
    asked = requests(("the fox", " jumps"))
    ((ours, _),) = HarnessModel(jobs(workers[0])).loglikelihood(asked)
    assert ours == pytest.approx(hf(model, peft=adapter).loglikelihood(asked)[0][0], 1e-5)
    assert ours != pytest.approx(hf(model).loglikelihood(asked)[0][0], 1e-3)


def test_the_hf_backends_names_for_models(model, jobs):
    arguments = {"pretrained": "org/a+org/b", "revision": "v1+v2", "gguf_file": "none+m.gguf"}
    keywords = ensemble_keywords(arguments | {"trust_remote_code": True, "batch_size": "auto:2"})
    assert keywords == {"workers": ["org/a@v1", "org/b/m.gguf@v2"]}
    for wrong, message in [
        (arguments | {"revision": "a+b+c"}, "Give 1, or 3"),
        ({"revision": "v1"}, "needs pretrained"),
        ({"pretrained": "org/a", "tokenizer": "org/b"}, "tokenizer=org/b"),
        ({"pretrained": model, "peft": model}, "not a PEFT adapter"),
        ({"pretrained": model, "parallelize": True}, "'parallelize' is not a setting"),
        ({"enable_thinking": True}, "needs think_end_token"),
        ({"ensemble": jobs(model), "dtype": "int8"}, "already loaded"),
    ]:
        with pytest.raises(InputError, match=message):
            HarnessModel(**wrong)


def test_only_a_worker_whose_template_refuses_the_system_message_loses_it(wordy, jobs, tmp_path):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}b"
    ensemble = jobs(wordy, tiny.save(tmp_path, tiny.build(vocab_size=8), tokenizer))
    backend = HarnessModel(ensemble)
    chats = [[{"role": "system", "content": s}, {"role": "user", "content": "c"}] for s in "ef"]
    with pytest.warns(UserWarning, match="no system message"):
        backend.loglikelihood(requests(*((backend.apply_chat_template(c), " d") for c in chats)))
    assert [row["prompt_token_ids"] for row in ensemble.sent] == [
        [[4], [0, 6, 4, 3]],
        [[4], [0, 7, 4, 3]],
    ]


@pytest.mark.slow
def test_the_command_and_each_workers_own_template(zoo, tasks, tmp_path):
    command = [sys.executable, "-m", "specfed_mpi.harness", "--tasks", tasks[1][1], "--limit", "1"]
    command += [
        "--model_args",
        f"workers={'+'.join(zoo.workers)},weights=1+3",
        "--apply_chat_template",
    ]
    command += ["--log_samples", "--output_path", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr[-3000:]
    assert re.search(r"\|Tasks *\|Version *\|", result.stdout), result.stdout
    (sample,) = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines())
    tokens = tiny.byte_tokenizer().encode(" the fox", add_special_tokens=False)
    mixed = oracle.logprobs(zoo.workers, sample["doc"]["long"], tokens, [1, 3])[0]
    wanted = mixed[range(len(tokens)), tokens].sum()
    assert float(sample["filtered_resps"][0][0]) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.slow
def test_on_bytes_each_worker_reads_its_own_tokens(model, tmp_path):
    other = tiny.save(tmp_path, tiny.build(), tiny.byte_tokenizer(text=tiny.TEXT[::-1]))
    with Ensemble(workers=[model, other], chat="off") as ensemble:
        backend = HarnessModel(ensemble)

        def ask(kind, *arguments):
            return getattr(backend, kind)(requests(arguments))[0]

        pair, text = ensemble.score([("the fox", " jumps"), ("", tiny.TEXT * 5)])
        assert ask("loglikelihood", "the fox ", "jumps")[0] == pytest.approx(pair.logprob)
        assert ask("loglikelihood_rolling", text.text) == pytest.approx(text.logprob)
        (sample,) = ensemble.generate("the fox", temperature=0, max_new_tokens=5)
        assert ask("generate_until", "the fox", {"max_gen_toks": 5}) == sample.text
