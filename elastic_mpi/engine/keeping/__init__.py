"""In the coordinator: copies of results and checkpoints, and their reuse."""
