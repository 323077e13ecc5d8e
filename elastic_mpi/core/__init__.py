"""Pure decisions: events and the time in, instructions out. Standard library only."""
