"""Python runs this in every process of a round whose disk has faults."""

from chaoslib import disk

disk.intercept()
