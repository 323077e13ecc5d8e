"""Copies of results and checkpoints on disk, as opaque bytes.

The scheduler talks to `copies.CopyStore`, which lives on its event loop, keeps to `--keep-limit`
and writes its `changes` in the background. Beneath it, `kept.KeptStore` does the blocking work on
the coordinator's own files, in the format of `records`.

Large `values` and the `shards` of shuffles do not pass through the coordinator. Workers write them
to `files` that the coordinator names and deletes. Copies that no task needs stay as `spares`,
and `exit_codes` says whose have finished. `discarding` deletes them when no coordinator is running.
`reader` lists and loads them from any process, and changes nothing.
"""
