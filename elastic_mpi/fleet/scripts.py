"""A fleet's job scripts, each with its own policy, and what their first jobs have shown."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.fleet.backlog import Backlog, Offer, SectionSource, sections_needed
from elastic_mpi.core.fleet.demand import Demand
from elastic_mpi.core.fleet.policy import Policy
from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.backend import Tempo
from elastic_mpi.fleet.notices import Notices
from elastic_mpi.site.jobs import batch

ALL_JOIN_WITHIN = 30.0


@dataclass
class JobScript:
    path: Path | None  # None for the sections on this machine
    name: str | None
    policy: Policy
    notices: Notices
    offer: Offer | None = None

    @property
    def paused(self) -> str | None:
        """The error that made it stop submitting, if it has."""
        return self.notices.last_failure if self.policy.paused else None

    @property
    def sections(self) -> list[PoolSection]:
        allocations = (job.allocation for job in self.policy.jobs.values())
        return [allocation.section for allocation in allocations if allocation.section]

    def target(self) -> dict[str, Any]:
        demand = self.policy.demand
        bounds = {"minimum": demand.minimum, "maximum": demand.maximum, "wanted": demand.wanted}
        return {"name": self.name, "path": str(self.path), **bounds, "paused": self.paused}

    def learn(self, backlog: Backlog, now: float) -> None:
        """From its newest whole section, as the script may have been edited."""
        for section in sorted(self.sections, key=lambda section: section.joined_at):
            offer = backlog.offers.get(section.id, ())
            is_whole = sum(group.number for group in offer) >= section.spec.size
            is_all_there_is = not self.offer and now - section.joined_at > ALL_JOIN_WITHIN
            if offer and (is_whole or is_all_there_is):
                self.offer = offer


def scripts_of(settings: Settings, tempo: Tempo, *, submits: bool) -> list[JobScript]:
    """There is always one, as a fleet that submits nothing still follows the sections' jobs."""
    paths: Sequence[Path | None] = settings.sbatch or [None]
    # The same for every coordinator of one scheduler file, as its jobs would join any of them.
    family = _digest(settings.scheduler_file or secrets.token_hex(), 10) if submits else "none"
    tags, own = [_digest(path, 4) if path else "0" for path in paths], batch.current_job()
    incarnation, scripts = secrets.token_hex(3), []
    for path, tag in zip(paths, tags, strict=True):
        demand = Demand(tempo.rise_after, tempo.fall_after)
        policy = Policy(
            family, incarnation, demand, settings.join_timeout, tempo.first_backoff, tag, tags
        )
        policy.own_job = own.id if own else None
        has_a_namesake = path and sum(other.name == path.name for other in settings.scripts) > 1
        name = (str(path) if has_a_namesake else path.name) if path else None
        scripts.append(JobScript(path, name, policy, Notices(name if len(paths) > 1 else None)))
    return scripts


def _digest(path: Path | str, length: int) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:length]


def script_called(scripts: Sequence[JobScript], name: str, path: str | None) -> JobScript:
    """`path` is what the name stands for in the caller's folder."""
    real = os.path.realpath(path) if path else None
    by_path = (s for s in scripts if s.path and os.path.realpath(s.path) == real)
    if found := next(by_path, None) or next((s for s in scripts if s.name == name), None):
        return found
    known = ", ".join(script.name for script in scripts if script.name) or "none, as it is local"
    raise ElasticMPIError(f"The fleet has no script {name}. It has: {known}.")


def follow(scripts: Sequence[JobScript], backlog: Backlog, patience: float, now: float) -> None:
    sources = []
    for script in scripts:
        policy, demand = script.policy, script.policy.demand
        script.learn(backlog, now)
        working = sum(job.working for job in policy.counted(now))
        overdue = policy.overdue(now, patience)
        sources.append(
            SectionSource(demand.minimum, demand.maximum, script.offer, working, overdue)
        )
    own = {section.id for script in scripts for section in script.sections}
    others = [offer for section, offer in backlog.offers.items() if section not in own]
    needed = sections_needed(backlog.tasks, others, sources)
    if backlog.holds_unkept_results and not (others or any(needed)):
        needed[next((n for n, source in enumerate(sources) if source.working), 0)] = 1
    for script, sections in zip(scripts, needed, strict=True):
        script.policy.demand.follow(sections, now)
        script.policy.gives_way = backlog.work_waits and script is not scripts[0]
