"""Interprets `--worker-class` and `--worker-options` for a worker whose Nanny is its rank."""

from __future__ import annotations

import difflib
import inspect
import os
from collections.abc import Mapping
from typing import Any

import dask.config
from distributed import Nanny, Worker
from distributed.core import Server
from distributed.utils import import_term

from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings
from elastic_mpi.errors import ElasticMPIError

# These arguments are about a Nanny's own process and port, which do not exist here.
_WITHOUT_EFFECT = ("port", "quiet", "reconnect")
_REPLACED = {
    "preload_nanny": "--preload",
    "preload_nanny_argv": "--preload",
    "listen_address": "--host and --worker-port",
}


def worker_class_and_options(settings: Settings) -> tuple[type[Any], dict[str, Any]]:
    """Return the class to run in the worker's process, and the user's arguments for it."""
    options = dict(settings.worker_options)
    chosen = _load(settings.worker_class, "--worker-class")
    if chosen is Nanny:
        return _unwrap_nanny(options)
    _refuse_unknown(chosen, options)
    return chosen, options


def adapt_arguments(chosen: type[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Adapt a worker's arguments to a class such as dask-cuda's.

    That class starts Nannies, and takes its arguments as `dask worker` takes flags.
    """
    if issubclass(chosen, Worker | Nanny):
        return arguments
    parameters = inspect.signature(chosen).parameters
    adapted = dict(arguments)
    if isinstance(resources := adapted.get("resources"), Mapping):
        adapted["resources"] = values.RESOURCES.write(resources)
    if "port" in adapted and "worker_port" in parameters:
        adapted["worker_port"] = adapted.pop("port")
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        adapted.pop("startup_information", None)
    return adapted


def _unwrap_nanny(options: dict[str, Any]) -> tuple[type[Any], dict[str, Any]]:
    """Return the class and arguments of the worker that `Nanny(**options)` would start."""
    for name in options.keys() & _REPLACED.keys():
        raise ElasticMPIError(
            f"--worker-options has {name!r}, which needs a Nanny process, and here the rank does "
            f"a Nanny's work. Use {_REPLACED[name]}."
        )
    for name in _WITHOUT_EFFECT:
        options.pop(name, None)
    if "worker_port" in options:
        options["port"] = options.pop("worker_port")
    inner = _load(options.pop("worker_class", None) or Worker, "worker_class in --worker-options")
    env = _take_mapping(options, "env")
    config = _take_mapping(options, "config")
    _refuse_unknown(inner, options)
    if not env and not config:
        return inner, options

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        os.environ.update({name: str(value) for name, value in env.items()})
        dask.config.update(dask.config.config, dask.config.expand_environment_variables(config))
        inner.__init__(self, *args, **kwargs)

    return type(inner.__name__, (inner,), {"__init__": __init__}), options


def _take_mapping(options: dict[str, Any], name: str) -> Mapping[str, Any]:
    value = options.pop(name, None) or {}
    if not isinstance(value, Mapping):
        raise ElasticMPIError(f"{name} in --worker-options must be a JSON object, not {value!r}.")
    return value


def _load(term: str | type[Any], source: str) -> type[Any]:
    advice = "Give a class with its module, like distributed.Worker, that every node can import."
    try:
        found = import_term(term) if isinstance(term, str) else term
    except Exception as error:  # Importing runs the user's module, which may raise anything.
        raise ElasticMPIError(
            f"{source} {term!r} cannot be imported ({type(error).__name__}: {error}). {advice}"
        ) from None
    if not (isinstance(found, type) and issubclass(found, Server)):
        raise ElasticMPIError(f"{source} {term!r} is not a Dask worker class. {advice}")
    return found


def _refuse_unknown(chosen: type[Any], options: Mapping[str, Any]) -> None:
    if chosen.__init__ is not Worker.__init__:
        return  # Another constructor may take anything out of its **kwargs.
    known = {name for base in (Worker, Server) for name in inspect.signature(base).parameters}
    for name in sorted(options.keys() - known):
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "See help(distributed.Worker)."
        raise ElasticMPIError(
            f"--worker-options has {name!r}, which {chosen.__name__} does not take. {advice}"
        )
