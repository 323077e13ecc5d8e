"""Gives each of a fleet's job scripts its own policy, and shares the backlog out among them."""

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
    """One job script, with its jobs and what their sections have been seen to offer."""

    path: Path | None  # The sections on this machine have no script.
    name: str | None
    policy: Policy
    notices: Notices
    real_path: str | None = None
    offer: Offer | None = None
    unread_logs: int = 0  # This many failed starts will be reported once their logs have been read.

    @property
    def paused(self) -> str | None:
        """Return the error that made this script stop submitting, if it has."""
        return self.notices.last_failure if self.policy.paused and not self.unread_logs else None

    @property
    def sections(self) -> list[PoolSection]:
        allocations = (job.allocation for job in self.policy.jobs.values())
        return [allocation.section for allocation in allocations if allocation.section]

    def target(self) -> dict[str, Any]:
        demand = self.policy.demand
        bounds = {"minimum": demand.minimum, "maximum": demand.maximum, "wanted": demand.wanted}
        return {"name": self.name, "path": str(self.path), **bounds, "paused": self.paused}

    def update_offer(self, backlog: Backlog, now: float) -> None:
        """Take the offer from the newest whole section, as the script may have been edited."""
        for section in sorted(self.sections, key=lambda section: section.joined_at):
            offer = backlog.offers.get(section.id, ())
            is_whole = sum(group.number for group in offer) >= section.spec.size
            is_all_there_is = not self.offer and now - section.joined_at > ALL_JOIN_WITHIN
            if offer and (is_whole or is_all_there_is):
                self.offer = offer


def scripts_of(settings: Settings, tempo: Tempo, *, submits: bool) -> list[JobScript]:
    """Set up the fleet's scripts. This resolves their paths, and so uses the disk.

    There is always one, as a fleet that submits nothing still follows the sections' jobs.
    """
    paths: Sequence[Path | None] = settings.sbatch or [None]
    # All coordinators of one scheduler file share the family, as its jobs would join any of them.
    family = _digest(settings.scheduler_file or secrets.token_hex(), 10) if submits else "none"
    tags = [_digest(path, 4) if path else "0" for path in paths]
    own = batch.current_job()
    incarnation = secrets.token_hex(3)
    scripts = []
    for path, tag in zip(paths, tags, strict=True):
        demand = Demand(tempo.rise_after, tempo.fall_after)
        policy = Policy(
            family, incarnation, demand, settings.join_timeout, tempo.first_backoff, tag, tags
        )
        policy.own_job = own.id if own else None
        has_a_namesake = path and sum(other.name == path.name for other in settings.scripts) > 1
        name = (str(path) if has_a_namesake else path.name) if path else None
        notices = Notices(name if len(paths) > 1 else None)
        real_path = os.path.realpath(path) if path else None
        scripts.append(JobScript(path, name, policy, notices, real_path))
    return scripts


def _digest(path: Path | str, length: int) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:length]


def find_script(scripts: Sequence[JobScript], name: str, path: str | None) -> JobScript:
    """Find a script by its real or its given path, or else by its name, without using the disk."""
    for script in scripts:
        if path and path in (script.real_path, str(script.path)):
            return script
    for script in scripts:
        if script.name == name:
            return script
    known = ", ".join(script.name for script in scripts if script.name) or "none, as it is local"
    raise ElasticMPIError(f"The fleet has no script {name}. It has: {known}.")


def follow_backlog(
    scripts: Sequence[JobScript], backlog: Backlog, fallback_after: float, now: float
) -> None:
    """Tell each script's demand how many sections the backlog needs from it."""
    sources = []
    for script in scripts:
        policy = script.policy
        demand = policy.demand
        script.update_offer(backlog, now)
        working = sum(job.working for job in policy.counted(now))
        overdue = policy.overdue(now, fallback_after)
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
        script.policy.yields_to_earlier = backlog.work_waits and script is not scripts[0]
