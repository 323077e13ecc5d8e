"""Compares the files that finished rows name with what those rows have noted of them."""

from __future__ import annotations

import functools
import socket
from collections.abc import Iterator, Mapping

from elastic_mpi.core.sweeps.named_files import MISSING, NameVerdict, Sighting, WriteEvidence
from elastic_mpi.sweep.attempt import RowOutcome
from elastic_mpi.sweep.names import RowNames
from elastic_mpi.sweep.survey import Survey
from elastic_mpi.sweep.watching import NamedPath, look_at_name

REMEMBERED_STAMPS = 10_000


class RowChecker:
    """Stamps the names of rows as a worker would, but each only once."""

    def __init__(self, names: RowNames, survey: Survey) -> None:
        self._common = names.common
        self._survey = survey
        self._host = socket.gethostname()
        self._refreshed: set[str] = set()
        self.stamp = functools.lru_cache(REMEMBERED_STAMPS)(self._stamp)
        self._present = {
            name: named for name, named in names.common.items() if self.stamp(named) != MISSING
        }

    def _stamp(self, named: NamedPath) -> str:
        landmarks = None if named.name in self._common else self._survey.landmarks
        return look_at_name(named, self._refreshed, landmarks)[0].stamp

    def sightings(self, own: Mapping[str, NamedPath]) -> tuple[Sighting, ...]:
        """Describe a row's files as they are now, without saying whether it has read them."""
        found = ((named, self.stamp(named)) for named in (*self._present.values(), *own.values()))
        return tuple(Sighting(each.name, each.slot, now, now) for each, now in found if now)

    def problems(
        self,
        outcome: RowOutcome,
        own: Mapping[str, NamedPath],
        evidence: WriteEvidence,
        left: Mapping[str, str],
    ) -> Iterator[tuple[NamedPath, NameVerdict]]:
        """Yield the names that speak against a result. `own` are those from its row's values."""
        files = {file.name: file for file in outcome.files}
        for name in {*files, *self._present, *own}:
            named = own.get(name) or self._common.get(name)
            if named is None:  # It has become a log, or a program without text.
                continue
            file = files.get(name)
            now = self.stamp(named)
            if file is None and now == MISSING:
                continue
            verdict = evidence.judge(file or Sighting(name, named.slot, MISSING), now, left)
            if verdict is not NameVerdict.HOLDS and self._can_compare(
                named.local_path, outcome.host
            ):
                yield named, verdict

    def _can_compare(self, path: str, host: str | None) -> bool:
        if self._survey.is_own(self._survey.key(path)):
            return False
        return host == self._host or not self._survey.is_of_this_node(path)
