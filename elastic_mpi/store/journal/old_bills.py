"""Keeps the total cost of the runs whose journals have been removed."""

from __future__ import annotations

from pathlib import Path

import msgspec

from elastic_mpi.core.history.bill import Bill, add_up
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import replace_bytes
from elastic_mpi.store.folder import run_number

FILE_NAME = "earlier-runs.json"


class OldBills(msgspec.Struct):
    through: int = 0  # This is the number of the last run that the bill includes.
    bill: Bill = msgspec.field(default_factory=Bill)


def read_old_bills(runs: Path) -> OldBills:
    path = runs / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=OldBills)
    except FileNotFoundError:
        return OldBills()
    except (OSError, msgspec.DecodeError) as error:
        raise ElasticMPIError(
            f"Cannot read {path}: {error}. Delete it to count without the oldest runs."
        ) from None


def add_old_bill(run: Path, bill: Bill) -> None:
    """Add a run to the total. Runs must be added oldest first.

    A second call for a run does nothing, so a kill at any point does no harm.
    """
    old = read_old_bills(run.parent)
    if run_number(run) > old.through:
        total = add_up([old.bill, bill])
        total.settle_all_but(bill.allocations)  # These may continue in the next run.
        replace_bytes(run.parent / FILE_NAME, msgspec.json.encode(OldBills(run_number(run), total)))
