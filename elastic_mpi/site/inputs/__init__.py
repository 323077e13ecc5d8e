"""Tells whether the files that some work has read are still the same.

`stamps` describes a file or a folder, so that it can be compared with its own earlier description.
`commands` finds the files and variables that a command and its scripts name. `first_use` tells a
program's output from an input that was edited. Both `map` and the reuse of results go by these.
"""
