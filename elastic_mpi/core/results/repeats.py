"""Measures how much of a run's recent work went into computing lost results again."""

from __future__ import annotations

TOLERATED = 0.02  # This and the next are shares of the useful work.
ALARMING = 0.2
_NOTICED_FROM = 0.1  # This is in seconds beyond the tolerated share.
_ALARM_FROM = 10.0
_ALARM_RUNS = 3


class Repeats:
    """Keeps a debt that repeated seconds run up, and that each useful second pays a share of."""

    def __init__(self) -> None:
        self._debt = 0.0
        self._alarming_debt = 0.0
        self._runs = 0  # This counts the repeats since the alarming debt was last paid off.

    def add(self, seconds: float, *, repeated: bool) -> None:
        if repeated:
            self._debt += seconds
            self._alarming_debt += seconds
            self._runs += 1
        elif self._debt:
            self._debt = max(0.0, self._debt - TOLERATED * seconds)
            self._alarming_debt = max(0.0, self._alarming_debt - ALARMING * seconds)
            if not self._alarming_debt:
                self._runs = 0

    @property
    def is_costly(self) -> bool:
        """Return whether more copies would pay."""
        return self._debt > _NOTICED_FROM

    @property
    def is_alarming(self) -> bool:
        """Return whether so much is redone that the user should be warned."""
        return self._alarming_debt > _ALARM_FROM and self._runs >= _ALARM_RUNS
