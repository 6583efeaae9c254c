import pytest
from mpi_jobs import ROOT

from specfed_mpi.command_line import build_parser, parse_settings
from specfed_mpi.errors import InputError
from specfed_mpi.settings import Settings, flag


def parse(line):
    return parse_settings(build_parser("", ""), line.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--weights 1 -1", "needs --combine product"),
        ("--weights 0 0", "all zero"),
        ("--weights 1 nan", "finite"),
        ("--top-k 100000000000000000000", "less than"),
        ("--gpu-mode graphs --device cpu", "needs --device cuda"),
        ("--weights 1 2 3", "3 values for 2 workers"),
        ("--temprature 1", "Did you mean --temperature"),
        ("--temperature 11", "less than or equal to 10"),
        ("--gamma many", "--gamma many"),
        ("--protocol fast", "exact, dense"),
        ("--uplink-k 32", "no effect with --protocol exact"),
        ("--protocol dense --uplink-k 32", "--audit-k"),
        ("--protocol dense --reach 3", "no effect"),
        ("--protocol dense --temperature-on ensemble", "needs --protocol exact"),
        ("--protocol renormalize --audit-k 3", "needs --protocol dense"),
        ("--protocol dense --audit-k 3 --uplink-dtype float16", "float32"),
        ("--protocol renormalize --uplink-k 1 2 3", "one per worker"),
        ("--protocol renormalize --uplink-k 0", "count from 1"),
        ("--protocol dense --workers a b", "needs a draft"),
        ("--device cpu cpu", "then one per worker"),
        ("--device tpu", "unknown"),
        ("--shard 2/2 --out x", "from 0"),
        ("--shard 0/2", "needs --out"),
        ("--prompts a --dataset b", "only one"),
        ("--split train", "needs --dataset"),
        (r"--template a\n{prompt}", "--template-file"),
        ("--chat-template-kwargs enable_thinking=false", "should be JSON"),
        ('--chat-template-kwargs {"truncation":true}', "truncation is not an argument"),
        ('--logit-bias {"the":5}', "--logit-bias the"),
        ("--combine product --weights 1 -1", "positive sum"),
        ("--combine product --protocol dense", "needs --protocol exact"),
        ("--system a b c", "one per worker"),
        ("--score --temperature 0", "no effect on scoring"),
        ("--score --protocol dense", "always exact"),
        ("--config missing.toml", "missing.toml"),
    ],
)
def test_bad_settings(line, message):
    with pytest.raises(InputError, match=message):
        parse(line)


def test_defaults_follow_the_protocol_and_the_workers():
    exact, paper = parse(r"--weights 3 1 --stop \n a\tb"), parse("--protocol redistribute")
    assert (exact.gamma, exact.temperature_on, exact.reach) == ("auto", "ensemble", 10)
    assert (exact.weights, exact.stop) == ([0.75, 0.25], ["\n", "a\tb"])
    assert (paper.gamma, paper.temperature_on) == (4, "models")
    assert "135M" in exact.draft
    assert parse("--workers a b").draft == "none"


def test_words_in_any_case_and_stop_strings_with_backslashes(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(
        r"""chat = "AUTO"
protocol = "Exact"
device = "CPU"
dtype = "Float32"
gamma = "Auto"
draft = "None"
heal = false
system = "AUTO"
stop = ['\times', '\neq', "\n\t"]"""
    )
    settings = parse(f"--config {config}")
    words = settings.chat, settings.protocol, settings.device[0], settings.dtype[0], settings.gamma
    assert words == ("auto", "exact", "cpu", "float32", "auto")
    assert (settings.draft, settings.heal, settings.system) == ("none", "off", "AUTO")
    assert settings.stop == [r"\times", r"\neq", "\n\t"]
    assert parse(r"--stop \\times \\\n \boxed").stop == [r"\times", "\\\n", r"\boxed"]
    config.write_text(r"stop = '\nQuestion'")
    with pytest.raises(InputError, match="double quotes"):
        parse(f"--config {config}")


def test_flags_override_a_config(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(
        '\ufeffmax-new-tokens = 5\ntop_k = 4\nworkers = "a"\ndataset = "d"\nsplit = "x"'
    )
    settings = parse(f"--config {config} --top-k 9 --prompt hi")
    assert (settings.max_new_tokens, settings.top_k, settings.workers) == (5, 9, ["a"])
    assert (settings.dataset, settings.prompt) == (None, ["hi"])
    config.write_text("max-tokens = 5")
    with pytest.raises(InputError, match=r"'max-tokens' is unknown\. Did you mean max-new-tokens"):
        parse(f"--config {config}")


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.toml")), ids=lambda path: path.name)
def test_shipped_configs_parse(path):
    assert parse(f"--config {path}") != Settings()


def test_every_flag_is_in_the_docs():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{flag(name)}" not in page] == []
