"""Keeps track of the user's own modules, so that tasks run the code that their script had.

A script takes a `snapshot` of the sources of its modules, and each graph names one. In every
process, `loading.modules` records which source each of the user's modules was executed from. In a
worker or a coordinator it also imports them from a snapshot, whatever their files hold by then.
`capturing` finds the sources in a script, and `retired` lets functions of a replaced module be
pickled by name.

The other files let `--resume` tell whether the code behind a kept result has changed. `stamps`
computes a stamp of a module or a package on disk, and `script_values` one of the values that a
script has set in its modules. In a worker, `sources` collects the stamps of what has been imported,
and compares those of an earlier result with what would be imported now.
"""
