"""Decides whether a result that an earlier run has kept may be reused.

`origins` records what a result was computed from. `validation` compares the modules and facts in
that record with what the workers find now, and `folders` says which files of a folder count.
`misses` explains to the user why a kept result matched no task of a script, and `retention` says
which results stay even if none can. The scheduler's `resume` package computes the fingerprints and
asks the workers.
"""
