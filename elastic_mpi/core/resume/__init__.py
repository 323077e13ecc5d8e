"""Decides whether a result that an earlier run has kept may be reused.

`origins` records what a result was computed from. `validation` compares the modules and files in
that record with what the workers find now. `misses` explains to the user why a kept result matched
no task of a script, and `retention` says which results stay even if none can. The scheduler's
`resume` package computes the fingerprints and asks the workers.
"""
