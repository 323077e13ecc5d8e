"""What has happened in a pool, as a fold of the journal's events."""
