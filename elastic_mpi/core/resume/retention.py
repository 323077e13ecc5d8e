"""Reads from a copy's label whom the copy can still serve once its task has let go of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# These are details of a label.
CAMPAIGN = "campaign"  # The restarts of its script in later jobs share this name.
SCRIPT = "script"  # The copy counts as finished once this script has succeeded.
INNER = "inner"  # No user has asked for this value to be computed.


def is_for_the_user(kind: str, fingerprint: str | None, details: Mapping[str, Any]) -> bool:
    """Return whether a copy stays to be listed and loaded, even if no run can reuse it."""
    if kind != "result":
        return False
    is_of_first_format = fingerprint is not None and "basis" not in details
    is_scattered = "content" in details
    return is_of_first_format or not (details.get(INNER) or is_scattered)
