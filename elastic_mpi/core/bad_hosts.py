"""Finds hosts on which different tasks keep failing that then succeed elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic_mpi.core.attempts import Place

TASKS_TO_BAN = 3


@dataclass
class BadHosts:
    banned: set[str] = field(default_factory=set)
    # Per worker slot, so that the good GPUs of a host do not clear its bad one.
    _counts: dict[str, dict[tuple[str, int | None], int]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    @property
    def suspicious(self) -> bool:
        return bool(self._counts)

    def succeeded(self, place: Place, failed_at: Iterable[Place]) -> list[str]:
        """A task succeeded at `place`. Returns the hosts that are banned by this."""
        # Tasks that fail now and then, anywhere, say nothing about a host.
        if place.host in self._counts:
            self._counts[place.host].pop((place.section, place.rank), None)
            if not self._counts[place.host]:
                del self._counts[place.host]
        newly_banned = []
        for host, failure in {p.host: p for p in failed_at if p.host != place.host}.items():
            if host in self.banned:
                continue
            counts, slot = self._counts[host], (failure.section, failure.rank)
            counts[slot] = counts.get(slot, 0) + 1
            if sum(counts.values()) >= TASKS_TO_BAN:
                self.banned.add(host)
                del self._counts[host]
                newly_banned.append(host)
        return newly_banned
