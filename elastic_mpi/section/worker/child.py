"""Sets up and ends a worker's process from the inside, so that tasks find an ordinary Python."""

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
from typing import NamedTuple, NoReturn

from elastic_mpi.engine.worker import printing
from elastic_mpi.section.worker.handle import WorkerMain, serve, tell
from elastic_mpi.section.worker.shared_state import SharedState
from elastic_mpi.section.worker.stacks import serve_stacks
from elastic_mpi.site.processes import environment, interpreter, linux
from elastic_mpi.site.processes.forking import Inheritance
from elastic_mpi.site.processes.signals import JOB_WIDE_SIGNALS, WARNINGS

DUMP_STACK = signal.SIGRTMAX


class ChildEnds(NamedTuple):
    """The worker's descriptors. The rank has the other end of each."""

    rank: int  # This carries the worker's news, and the rank's order to move or close.
    caught: int  # The worker writes the numbers of the signals that it catches here.
    stack: int  # A dying worker writes its stack here.
    output: tuple[int, int, int]  # These are stdout, stderr, and where to announce other pipes.
    stacks: tuple[int, int]  # These carry the requests for a live worker's stacks, and the dumps.

    def all(self) -> set[int]:
        return {self.rank, self.caught, self.stack, *self.output, *self.stacks}


@dataclass(frozen=True)
class WorkerChild:
    """The main function of a rank's fork that becomes a worker. It returns the exit code."""

    main: WorkerMain
    shared: SharedState
    ends: ChildEnds
    inheritance: Inheritance
    is_first: bool

    def __call__(self) -> int:
        os.setpgid(0, 0)  # This puts it out of reach of the signals that a launcher forwards.
        *standard, announcements = self.ends.output
        for stream, pipe in enumerate(standard, 1):
            os.dup2(pipe, stream)
            os.close(pipe)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self.inheritance.restore(is_first=self.is_first)
        self._close_rank_descriptors()
        for name in environment.launcher_variables(os.environ):
            del os.environ[name]
        # In a fork of a script, the exit handlers and finalisers would be the script's and MPI's.
        if self.inheritance.from_script:
            atexit._clear()
        for descriptor in self.ends.all() - {*standard}:
            os.set_inheritable(descriptor, False)
        _enable_crash_stacks(self.ends.stack)
        _take_over_signals(self.ends.caught)
        serve_stacks(*self.ends.stacks)
        printing.capture(socket.socket(fileno=announcements))
        rank = socket.socket(fileno=self.ends.rank)
        enter = functools.partial(tell, rank, "stage")
        # This is registered before any task's handler, and so runs after them.
        atexit.register(_last_exit_handler, os.getpid(), enter)
        try:
            if not serve(self.main, self.shared, rank):
                return 1
        except SystemExit as exit_:
            with contextlib.suppress(OSError):  # The pipe is full.
                os.write(self.ends.stack, traceback.format_exc().encode(errors="replace"))
            return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
        _prepare_exit(enter, abandons_tasks=bool(self.shared.running()))
        if self.inheritance.from_script:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        else:
            ctypes.pythonapi.Py_Exit(0)  # This does not unwind the stack, which may be the rank's.
        return 0

    def _close_rank_descriptors(self) -> None:
        """Close the descriptors that the rank has opened for itself."""
        gc.freeze()  # The pages of the rank's imports then stay shared.
        inherited = self.inheritance.descriptors - {int(os.environ.get("PMI_FD", -1))}
        keep = inherited | {0, 1, 2} | self.ends.all()
        for descriptor in linux.open_descriptors() - keep:
            os.close(descriptor)


def _enable_crash_stacks(stack: int) -> None:
    """Arrange that a fault, `os._exit` or the rank's signal writes a stack to this descriptor."""
    worker = os.getpid()
    real_exit = os._exit
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(DUMP_STACK, stack, all_threads=True)

    def exit_with_a_stack(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(stack, all_threads=False)
        real_exit(status)

    os._exit = exit_with_a_stack


def _note_only(number: int, frame: FrameType | None) -> None:
    pass


def _take_over_signals(caught: int) -> None:
    """Pass warnings on to the rank, by a write that needs no GIL, and do nothing else about them.

    They are caught and not ignored, because the programs of tasks would inherit that.
    """
    signal.set_wakeup_fd(caught, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    if signal.SIGALRM in WARNINGS:  # A fork has the rank's handler.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for number in JOB_WIDE_SIGNALS:
        signal.signal(number, _note_only)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _reset_signals_in_forks()


def _reset_signals_in_forks() -> None:
    """Reset the signals in the forks that tasks make.

    A signal can reach a child before its first line, so it is blocked until the child is set up.
    """
    worker = os.getpid()
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*JOB_WIDE_SIGNALS, signal.SIGINT})
        forking.is_worker = os.getpid() == worker

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset_in_child() -> None:
        if forking.is_worker:
            signal.set_wakeup_fd(-1)
            faulthandler.disable()
            for number in JOB_WIDE_SIGNALS:
                if signal.getsignal(number) is _note_only:
                    signal.signal(number, signal.SIG_DFL)
        unblock()  # This must come first, as a KeyboardInterrupt would be lost in this hook.
        if forking.is_worker and signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset_in_child)


def _prepare_exit(enter: Callable[[str], None], *, abandons_tasks: bool) -> None:
    """Prepare the interpreter's exit. `enter` tells the rank of each stage."""
    enter("the flushing of open files")
    interpreter.flush_files()  # This comes first, in case a later stage is cut off.
    if abandons_tasks:  # They run again elsewhere, so their threads and processes are not awaited.
        threading._shutdown = lambda: None  # type: ignore[attr-defined]
        for child in multiprocessing.active_children():
            child.terminate()
    enter("threads and atexit handlers that tasks have left")


def _last_exit_handler(worker: int, enter: Callable[[str], None]) -> None:
    if os.getpid() == worker:
        # Python would miss the files that a running task's thread refers to.
        interpreter.flush_files()
        enter("finalisers and the exit handlers of compiled libraries")
