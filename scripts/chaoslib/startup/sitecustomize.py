"""Python runs this in every process of a round whose state folder has faults."""

from chaoslib import disk

disk.intercept()
