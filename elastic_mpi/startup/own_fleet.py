"""The settings of a pool that brings its own sections: `elastic-mpi run` and `ElasticCluster`."""

from __future__ import annotations

import dataclasses

from elastic_mpi.config.settings import DEFINITIONS, For, Settings, flag_of, settings_for
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section import preflight
from elastic_mpi.site.obstacles import coordinator_problems


def for_own_fleet(settings: Settings) -> Settings:
    """Check them, and keep a local pool on loopback unless the user has said otherwise."""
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
    if not (found or settings.sbatch):  # what would stop a local section is known already
        section = dataclasses.replace(settings, scheduler=False)
        found = preflight.problems(section, rank=0, size=2, leads=False)
    if found:
        raise ElasticMPIError("\n".join(found))
    return settings
