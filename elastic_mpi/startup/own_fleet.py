"""Checks the settings of `elastic-mpi run` and `ElasticCluster`, which start their own sections."""

from __future__ import annotations

import dataclasses
import logging

from elastic_mpi.config.settings import DEFINITIONS, For, Settings, flag_of, settings_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.local import DEFAULT_SECTIONS
from elastic_mpi.section.startup import preflight
from elastic_mpi.site.checks.obstacles import coordinator_problems
from elastic_mpi.site.jobs import gpus

logger = logging.getLogger(__name__)


def for_own_fleet(settings: Settings) -> Settings:
    """Check the settings, and keep a local pool on loopback unless the user has said otherwise."""
    if settings.standby:
        raise ElasticMPIError(
            "standby is for a section or 'elastic-mpi coordinator'. This pool's coordinator runs "
            "beside its script, and starts at once."
        )
    if settings.sbatch:
        for name in settings_for(For.LOCAL_FLEET):
            if getattr(settings, name) != DEFINITIONS[name].default:
                raise ElasticMPIError(
                    f"{flag_of(name)} is for sections on this machine, and has no effect on the "
                    "jobs of --sbatch. Give only one of the two."
                )
    elif not (settings.interface or settings.host):
        settings = dataclasses.replace(settings, host="127.0.0.1")
    found = coordinator_problems(settings)
    if not (found or settings.sbatch):  # Local sections run here, so check for them too.
        section = dataclasses.replace(settings, scheduler=False)
        found = preflight.problems(section, rank=0, size=2, leads=False)
        found += _gpu_problems(settings)
    if found:
        raise ElasticMPIError("\n".join(found))
    return settings


def _gpu_problems(settings: Settings) -> list[str]:
    """Check the GPUs for all local sections, since none can see that it shares the machine."""
    workers = settings.ranks * settings.bounds_of(0, DEFAULT_SECTIONS)[1]
    if each := settings.gpus_per_worker:
        shortage = gpus.shortage(gpus.visible_gpus(), each, workers, "this machine")
        return [shortage] if shortage else []
    if settings.resources.get(gpus.RESOURCE) and workers > 1:
        logger.warning("%s", gpus.sharing_warning(workers, "this machine"))
    return []
