"""Says in words what each run did, with which models, on which prompts and machines."""

from collections import Counter
from typing import Any

from specfed_mpi.records.folder import is_finished
from specfed_mpi.report.runs import Run


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _models(run: Run) -> str:
    names = [f"{model['name']} ({model['arithmetic']})" for model in run.manifest["workers"]]
    if run.is_member_folder:
        return f"{names[run.settings['weights'].index(1)]} alone"
    if len(names) == 1:
        return names[0]
    *others, last = (
        name if count == 1 else f"{count} workers with {name}"
        for name, count in Counter(names).items()
    )
    listed = f"{', '.join(others)} and {last}" if others else last
    weights = ", with weights that vary by prompt," * run.records_weights
    return f"the {run.settings['combine']} of {listed}{weights}"


def _work(run: Run) -> str:
    count = sum(run.summary["finish_reasons"].values())
    if run.settings["score"]:
        return f"scored {_counted(count, 'text')}"
    if run.settings["choices_field"]:
        return f"made {_counted(count, 'choice')}"
    return f"wrote {_counted(count, 'answer')}"


def _source(settings: dict[str, Any]) -> str:
    if name := settings["prompts"] or settings["dataset"]:
        return f" of {name}"
    return " from the command line" if settings["prompt"] else ""


def describe(run: Run) -> str:
    attempts, settings = run.manifest["attempts"], run.settings
    hosts = dict.fromkeys(host for attempt in attempts for host in attempt["hosts"])
    prompts = _counted(run.manifest["prompts"]["count"], "prompt")
    shard = f"shard {settings['shard']} of " if settings["shard"] else ""
    members = " Its members also ran alone on these prompts." * bool(run.members)
    return (
        f"{run.label}: {_models(run)} {_work(run)}{'' if is_finished(run.folder) else ' so far'} "
        f"for {shard}{prompts}{_source(settings)}. The job began on {run.manifest['date'][:10]}, "
        f"on {', '.join(hosts)}, with the {settings['protocol']} protocol.{members}"
    )
