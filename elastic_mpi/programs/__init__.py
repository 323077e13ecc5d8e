"""External programs that a task runs: on the ranks that it has, and no longer than it lasts."""
