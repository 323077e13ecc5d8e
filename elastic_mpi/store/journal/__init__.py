"""The record of a run, for `status`, `report` and `logs` and for the next coordinator.

`events` writes the journal and reads it back as a `History`. When it removes an old journal,
`old_bills` keeps what that run has cost. `pool_log` sends notes and warnings both to the journal
and to the log. `output_log` stores what tasks print, and `output_search` finds it again.
"""
