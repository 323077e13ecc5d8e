"""Observes a worker's tasks, and checks the facts of kept results for its coordinator."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from elastic_mpi.code.loading import modules
from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.resume.validation import Fact, Module, judge, unknown
from elastic_mpi.engine.texts import texts_in
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.engine.worker.observing import checking, hooks, names, variables
from elastic_mpi.engine.worker.observing.folders import Folders
from elastic_mpi.engine.worker.observing.observer import Observer
from elastic_mpi.engine.worker.observing.trace import Site
from elastic_mpi.engine.worker.observing.user_modules import user_modules

MAX_FUNCTIONS = 64
MAX_ARGUMENTS = 100


class Observing:
    """Make this on the worker's event loop. `own` has the paths of the pool's files."""

    def __init__(self, worker: Any, sources: SourceWatcher, own: Iterable[str]) -> None:
        self._worker = worker
        self._sources = sources
        scratch = os.path.join(os.path.abspath(worker.local_directory), "")
        own = tuple(os.path.join(os.path.abspath(path), "") for path in own)
        folders = Folders((*own, scratch))
        loop_thread = threading.get_native_id()
        self._site = Site(scratch, own, folders, loop_thread, sources.stamp_new_modules)
        self._is_installed = False
        self._functions: dict[tuple[bytes, int], names.Code] = {}

    def new_attempt(self, *, is_coroutine: bool) -> ObservedAttempt:
        self._install()
        return ObservedAttempt(Observer(self._site, is_coroutine=is_coroutine), self._functions)

    def _install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            hooks.install(self._site)
            user_modules.add_worker(self._worker)

    def validator(self, **question: Any) -> functools.partial[dict[str, Any]]:
        """Return a call that answers `wire.VALIDATE`. It reads the disk, so give it a thread."""
        self._install()
        return functools.partial(self._validate, **question)

    def _validate(
        self,
        script: str,
        pinned: Mapping[str, str],
        modules: Sequence[Sequence[Any]],
        facts: Sequence[Sequence[Any]],
    ) -> dict[str, Any]:
        findings = self._sources.compare((Module(*module) for module in modules), script, pinned)
        known = [Fact(*fact) for fact in facts]
        stamps = checking.stamp_all(known, self._site.folders, user_modules.stamp_global)
        return {
            "modules": [(int(finding), what) for finding, what in findings],
            "facts": bytes(map(judge, known, stamps)),
        }


class ObservedAttempt:
    """Connects an observer to the steps of its attempt. The task's code runs in this context."""

    def __init__(self, observer: Observer, functions: dict[tuple[bytes, int], names.Code]) -> None:
        self.observer = observer
        observer.trace.before_first_path = _accept_earlier_changes
        self._functions = functions
        self._words: set[str] = set()
        self._identifiers: set[str] = set()
        self._facts: set[Fact] = set()

    def __enter__(self) -> None:
        hooks.start(self.observer)

    def __exit__(self, *_: object) -> None:
        hooks.stop(self.observer)

    @contextlib.contextmanager
    def unpickling(self) -> Iterator[None]:
        was_on_the_loop = self.observer.is_on_the_loop
        self.observer.is_on_the_loop = True
        try:
            with self:
                yield
        finally:
            self.observer.is_on_the_loop = was_on_the_loop

    def prepare(self, task: Any, pickled_function: object, inputs: Any, script: str) -> None:
        """Stamp what an unpickled task names, on the thread that is about to call it."""
        survey = functools.partial(self._survey, task, pickled_function, inputs)
        with hooks.Aside():
            try:
                self.observer.begin(script, survey, functools.partial(_arguments_of, task, inputs))
            except Exception as error:  # Stock Dask would run the task, so it runs.
                self.observer.doubt(f"could not be observed ({error!r})")

    def _survey(self, task: Any, pickled_function: object, inputs: Any) -> set[str]:
        parts = [task]
        surveys = []
        if isinstance(pickled_function, bytes) and hasattr(task, "args"):
            parts = [*task.args, *task.kwargs.values()]
            surveys.append(self._survey_function(task.func, pickled_function))
        surveys.append(names.survey_as_needed(parts, names.SAMPLE_OF_ARGUMENTS))
        texts = set().union(*(code.texts for code in surveys))
        addresses = [text for text in (*texts, *inputs) if type(text) is str and names.is_url(text)]
        if addresses:
            self._facts.add(unknown("named an address on the network"))
        if inputs:
            surveys.append(names.survey_as_needed(inputs, names.SAMPLE_OF_INPUTS))
            texts |= surveys[-1].texts
        self._identifiers.update(*(code.identifiers for code in surveys))
        self._words = self._identifiers | texts
        self._facts.update(user_modules.globals_among(self._identifiers))
        if {"dask", "config"} <= self._identifiers:
            self._facts.update(variables.settings_among(texts))
        return texts

    def _survey_function(self, function: object, pickled: bytes) -> names.Code:
        key = pickled, modules.changes
        code = self._functions.get(key)
        if code is None:
            if len(self._functions) >= MAX_FUNCTIONS:
                self._functions.clear()
            code = self._functions[key] = names.survey([function], names.MAX_VALUES)
        return code

    def report(self, *, is_finished: bool) -> TaskReport:
        """Say what the result or the checkpoint depends on. Call this where no observer listens."""
        try:
            facts, unused = self._conclude(is_finished=is_finished)
        except Exception as error:  # The task's result is good, and only its reuse is lost.
            facts, unused = {unknown(f"could not be observed ({error!r})")}, []
        report: TaskReport = {"facts": [(int(subject), *rest) for subject, *rest in facts]}
        if unused:
            report["unused"] = unused
        return report

    def _conclude(self, *, is_finished: bool) -> tuple[set[Fact], list[str]]:
        own = self.observer.facts(is_finished=is_finished)
        used = user_modules.used_by(self._words | self.observer.modules)
        others = [other for other in hooks.running() - {self.observer} if other.has_facts]
        if own or others:  # Another task may have filled a cache that this one has used.
            of_others = (other.facts(is_finished=False) for other in others)
            user_modules.note_caching(used, functools.cache(lambda: own.union(*of_others)))
        loaded = user_modules.loaded_for(used)
        facts = own | self._facts | user_modules.remembered_by(used, loaded)
        return facts, user_modules.all_but(loaded)


def _accept_earlier_changes() -> None:
    """Keep a task's files from being blamed for what has changed in modules before it read any."""
    if not any(each.trace.paths or each.variables for each in hooks.running()):
        user_modules.accept_changes()


def _arguments_of(task: Any, inputs: Any) -> set[str]:
    return texts_in([task, *inputs], MAX_ARGUMENTS, with_numbers=True).texts
