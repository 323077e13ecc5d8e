"""The life of a worker's process, from the inside. Its tasks should find an ordinary Python."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

from elastic_mpi.engine.worker import printing
from elastic_mpi.section.shared_state import SharedState
from elastic_mpi.section.stacks import serve_stacks
from elastic_mpi.section.worker_handle import WorkerMain, serve, tell
from elastic_mpi.site.processes import environment, interpreter, linux
from elastic_mpi.site.processes.forking import Inheritance
from elastic_mpi.site.processes.signals import SWEEPS, WARNINGS

DUMP_STACK = signal.SIGRTMAX


@dataclass(frozen=True)
class WorkerChild:
    main: WorkerMain
    shared: SharedState
    # Descriptors, each of which the rank has the other end of.
    rank: int
    caught: int
    stack: int
    output: tuple[int, int, int]  # standard output and error, and where to announce other pipes
    stacks: tuple[int, int]
    inheritance: Inheritance
    is_first: bool

    @property
    def descriptors(self) -> set[int]:
        return {self.rank, self.caught, self.stack, *self.output, *self.stacks}

    def __call__(self) -> int:
        os.setpgid(0, 0)  # out of reach of the signals that a launcher forwards
        *standard, announcements = self.output
        for stream, pipe in enumerate(standard, 1):
            os.dup2(pipe, stream)
            os.close(pipe)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self.inheritance.take_up(is_first=self.is_first)
        self._shed_the_rank()
        for name in environment.of_the_launcher(os.environ):
            del os.environ[name]
        # In a fork of a script, the exit handlers and finalisers would be the script's and MPI's.
        if self.inheritance.of_a_script:
            atexit._clear()
        for descriptor in self.descriptors - {*standard}:
            os.set_inheritable(descriptor, False)
        _leave_a_stack(self.stack)
        _take_over_signals(self.caught)
        serve_stacks(*self.stacks)
        printing.capture(socket.socket(fileno=announcements))
        rank = socket.socket(fileno=self.rank)
        enter = functools.partial(tell, rank, "stage")
        atexit.register(_after_the_tasks_handlers, os.getpid(), enter)  # before any task's
        try:
            if not serve(self.main, self.shared, rank):
                return 1
        except SystemExit as exit_:
            with contextlib.suppress(OSError):  # the pipe is full
                os.write(self.stack, traceback.format_exc().encode(errors="replace"))
            return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
        _prepare_the_end(enter, abandons_tasks=bool(self.shared.running()))
        if self.inheritance.of_a_script:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        else:
            ctypes.pythonapi.Py_Exit(0)  # without unwinding the stack, which may be the rank's
        return 0

    def _shed_the_rank(self) -> None:
        gc.freeze()  # so that the pages of the rank's imports stay shared
        inherited = self.inheritance.descriptors - {int(os.environ.get("PMI_FD", -1))}
        keep = inherited | {0, 1, 2} | self.descriptors
        for descriptor in linux.open_descriptors() - keep:
            os.close(descriptor)


def _leave_a_stack(stack: int) -> None:
    worker, real_exit = os.getpid(), os._exit
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(DUMP_STACK, stack, all_threads=True)

    def exit_with_a_stack(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_exit(status)

    os._exit = exit_with_a_stack


# Signals


def _leave_it_to_the_rank(number: int, frame: FrameType | None) -> None:
    pass


def _take_over_signals(caught: int) -> None:
    """A warning is only passed to the rank, by a write that needs no GIL.

    It is caught and not ignored, because the programs of tasks would inherit that.
    """
    signal.set_wakeup_fd(caught, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    if signal.SIGALRM in WARNINGS:  # a fork has the rank's handler
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for number in SWEEPS:
        signal.signal(number, _leave_it_to_the_rank)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _give_forks_ordinary_signals()


def _give_forks_ordinary_signals() -> None:
    """A signal can reach a child before its first line, so it is blocked until the child is set."""
    worker, forking = os.getpid(), threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*SWEEPS, signal.SIGINT})
        forking.is_worker = os.getpid() == worker

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def be_an_ordinary_child() -> None:
        if forking.is_worker:
            signal.set_wakeup_fd(-1)
            faulthandler.disable()
            for number in SWEEPS:
                if signal.getsignal(number) is _leave_it_to_the_rank:
                    signal.signal(number, signal.SIG_DFL)
        unblock()  # now, as a KeyboardInterrupt would be lost in this hook
        if forking.is_worker and signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=be_an_ordinary_child)


# The end


def _prepare_the_end(enter: Callable[[str], None], *, abandons_tasks: bool) -> None:
    enter("the flushing of open files")
    interpreter.flush_files()  # first, in case a later stage is cut off
    if abandons_tasks:  # they run again elsewhere, so their threads and processes are not awaited
        threading._shutdown = lambda: None  # type: ignore[attr-defined]
        for child in multiprocessing.active_children():
            child.terminate()
    enter("threads and atexit handlers that tasks have left")


def _after_the_tasks_handlers(worker: int, enter: Callable[[str], None]) -> None:
    if os.getpid() == worker:
        interpreter.flush_files()  # Python would miss those that a running task's thread refers to
        enter("finalisers and the exit handlers of compiled libraries")
