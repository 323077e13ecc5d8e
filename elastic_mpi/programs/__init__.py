"""External programs that a task runs: shielded from warnings, and on the ranks that it has."""
