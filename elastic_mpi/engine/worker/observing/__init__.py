"""Finds out what each task reads and writes, in a pool that reuses results.

An `observer` follows one attempt, and writes a `trace` of its `paths` and `variables`.
`conclusions` turns that into facts (`core/resume`). Each of three sources covers a gap in the last:

- `hooks` see exactly which files Python opens, lists and looks for, which variables it looks up,
  which programs it starts, and whether it uses the network.
- Compiled code and programs read unseen. So the files and `folders` that a task or a command names
  anywhere count too. `names` finds those.
- The kernel's `counters` say whether anything has read unseen. If so, and no name accounts for it,
  the result is not reused.

What the user's modules read as they are imported, or hold in a cache, outlasts an attempt.
`user_modules` passes that on to the later tasks that use them. `checking` stamps the facts again
when a result is to be reused, and `service` is the worker's way into all of this.
"""
