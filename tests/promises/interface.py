"""Lists all that a user's program can rely on, a line each. Run it to add new lines to the list."""

import inspect
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import click

import elastic_mpi
from elastic_mpi.cli.verbs import VERBS

RELEASED = Path(__file__).with_name("released.txt")
STATE = Path(__file__).parents[1] / "samples" / "release-641fb54" / "state"
JOURNAL_WITH_A_FLEET = STATE.parents[1] / "journal-format-1.jsonl"


def arguments(name, function):
    for position, (argument, details) in enumerate(inspect.signature(function).parameters.items()):
        by_position = details.kind is details.POSITIONAL_OR_KEYWORD
        where = f"at {position}" if by_position else details.kind.description
        default = "" if details.default is details.empty else f", default {details.default!r}"
        yield f"argument {name}({argument}): {where}{default}"


def python_names():
    for name in elastic_mpi.__all__:
        value = getattr(elastic_mpi, name)
        module = getattr(value, "__module__", "elastic_mpi")
        if not module.startswith("elastic_mpi") or not callable(value):
            yield f"name {name}"  # dask-mpi's own, or a constant
            continue
        yield f"name {name}: in {module}"
        if not inspect.isclass(value) or not issubclass(value, Exception):
            yield from arguments(name, value)
        for owner in value.__mro__ if inspect.isclass(value) else ():
            if not owner.__module__.startswith("elastic_mpi"):
                yield f"class {name}: is a {owner.__name__}"
                break
            for attribute, member in vars(owner).items():
                if not attribute.startswith("_"):
                    yield f"name {name}.{attribute}"
                    if inspect.isfunction(member):
                        yield from arguments(f"{name}.{attribute}", member)


def commands():
    for verb, (target, _) in {"": ("section:command", ""), **VERBS}.items():
        module, attribute = target.split(":")
        line = f"elastic-mpi {verb}".strip()
        yield f"command {line}"
        for parameter in getattr(import_module(f"elastic_mpi.cli.{module}"), attribute).params:
            if isinstance(parameter, click.Argument):
                yield f"flag {line} <{parameter.name}>"
            else:
                value = "" if parameter.is_flag else " VALUE"
                for flag in (*parameter.opts, *parameter.secondary_opts):
                    yield f"flag {line} {flag}{value}"


def fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"field {path}.{name}"
            yield from fields(f"{path}.{name}", item)


def json_fields():
    yield from fields("history", elastic_mpi.read_history(state_dir=STATE))
    with tempfile.TemporaryDirectory() as state:
        run = Path(state, "runs", "000001-sample")
        run.mkdir(parents=True)
        shutil.copy(JOURNAL_WITH_A_FLEET, run / "journal.jsonl")
        yield from fields("history", elastic_mpi.read_history(state_dir=state))


def settings():
    from elastic_mpi.config.settings import DEFINITIONS

    for name, definition in DEFINITIONS.items():
        yield f"setting {name}: default {definition.default!r}"


def metrics():
    from elastic_mpi.core.history.fold import History
    from elastic_mpi.engine.scheduler.commands.metrics import _metrics

    for family in _metrics(History()):
        for sample in family.samples:
            yield f"metric {sample.name} {sample.labels or ''}".strip()


def current():
    return {*python_names(), *commands(), *json_fields(), *settings(), *metrics()}


def released():
    return set(RELEASED.read_text().splitlines())


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
