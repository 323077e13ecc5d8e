"""The mechanisms that keep a process responsive when its disk or its own code fails.

No disk call runs on an event loop, because a shared file system can hang for minutes.
`disk_threads` runs such calls on daemon threads. `writer` builds on it: a `BackgroundWriter`
writes its owner's changes in batches, and survives any error. `atomic` replaces a file in one step.

`periodic` runs periodic jobs, and reports the errors that nobody expected. For the errors that are
expected, such as a full disk, `recurring` gives one warning each time that the cause appears.
"""
