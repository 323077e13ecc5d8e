"""Children of a user's script. They start as new interpreters, with the script's surroundings.

A fork would have the locks and queues of the script's libraries without their threads, and each
would begin with the same random numbers.
"""

from __future__ import annotations

import logging
import marshal
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection
from typing import Any, BinaryIO, NoReturn

import cloudpickle
import dask.config

from elastic_mpi.site import environment, linux
from elastic_mpi.site.hash_seed import HASH_SEED
from elastic_mpi.site.script_globals import ScriptGlobals

# Only built-in modules are safe to import before the script's path is in place.
_PROGRAM = (
    "import marshal, sys; orders = open({}, 'rb'); sys.path[:] = marshal.load(orders); "
    "from elastic_mpi.site.fresh import obey; obey(orders)"
)


class FreshInterpreters:
    def __init__(self, prepare: Callable[[], None]) -> None:
        """Each calls `prepare` before it loads its work."""
        self._globals = ScriptGlobals()
        surroundings = sys.argv, dask.config.config, _logging_settings()
        self._steps = [cloudpickle.dumps(step) for step in (self._globals, surroundings, prepare)]

    def start(self, main: Callable[[], int], descriptors: Collection[int]) -> int:
        """Like `linux.fork`. The child has only these descriptors and the standard ones."""
        with open(linux.memory_file(), "w+b") as orders:
            marshal.dump([str(entry) for entry in sys.path], orders)
            orders.writelines([pickle.dumps(os.getpid()), *self._steps, cloudpickle.dumps(main)])
            orders.seek(0)
            linux.flush_output()
            child = subprocess.Popen(
                [sys.executable, *_flags(), "-c", _PROGRAM.format(orders.fileno())],
                pass_fds=[orders.fileno(), self._globals.file.descriptor, *descriptors],
                env=_environment(),
                process_group=0,
            )
        child.returncode = 0  # or `subprocess` would collect the status that the caller needs
        return child.pid

    def close(self) -> None:
        os.close(self._globals.file.descriptor)


def obey(orders: BinaryIO) -> NoReturn:
    """The child's side."""

    def main() -> int:
        with orders:
            pickle.load(orders).restore_on_import()
            sys.argv[:], config, log_settings = pickle.load(orders)
            dask.config.config.update(config)
            _set_up_logging(*log_settings)
            pickle.load(orders)()
            work: Callable[[], int] = pickle.load(orders)
        return work()

    linux.be_child_of(pickle.load(orders), main)


def _flags() -> list[str]:
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [*flags, "-u"] if getattr(sys.__stdout__, "write_through", False) else flags


def _environment() -> dict[str, str]:
    """Outside the job's MPI. A coordinator must still know its job."""
    variables = {"PYTHONHASHSEED": HASH_SEED, **os.environ}
    for name in set(environment.of_the_launcher(variables)) - {"FLUX_JOB_ID"}:
        del variables[name]
    return variables


def _logging_settings() -> tuple[dict[str, int], list[tuple[Any, ...]]]:
    """The loggers' levels, and the handlers that write to a file or a standard stream."""
    named = logging.root.manager.loggerDict
    loggers = {"": logging.root} | {n: x for n, x in named.items() if isinstance(x, logging.Logger)}
    handlers = []
    for name, logger in loggers.items():
        if name.partition(".")[0] in ("distributed", "elastic_mpi"):  # they make their own
            continue
        for handler in logger.handlers:
            stream = getattr(handler, "stream", None)
            standard = (
                "stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else ""
            )
            path = getattr(handler, "baseFilename", None)
            is_basic = not name or path  # a library adds its own stream again on import
            if is_basic and (standard or path):
                plain = type(handler.formatter) is logging.Formatter
                handlers.append((name, standard, path, handler.level, plain and handler.formatter))
    return {name: logger.level for name, logger in loggers.items() if logger.level}, handlers


def _set_up_logging(levels: dict[str, int], handlers: list[tuple[Any, ...]]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    for name, standard, path, level, formatter in handlers:
        handler = (
            logging.FileHandler(path, delay=True)
            if path
            else logging.StreamHandler(getattr(sys, standard))
        )
        handler.setLevel(level)
        handler.setFormatter(formatter or None)
        logging.getLogger(name).addHandler(handler)
