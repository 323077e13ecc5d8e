"""The mechanisms that keep a process responsive when its disk or its own code fails.

A shared file system can hang for minutes, so a running pool makes no disk call on an event loop,
other than imports. `disk_threads` runs such calls on daemon threads. `writer` builds on it: a
`BackgroundWriter` writes its owner's changes in batches, and survives any error. `atomic` replaces
a file in one step. `retries` repeats a step while its error is one that may pass.

`periodic` runs periodic jobs, and reports the errors that nobody expected. For the errors that are
expected, such as a full disk, `recurring` gives one warning each time that the cause appears.
"""
