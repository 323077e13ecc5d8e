"""Everything that a pool keeps in its state folder.

`folder` opens that folder and gives each coordinator a subfolder, called its run. In the run,
`journal` records what happened and what the tasks printed, and `results` keeps the values of tasks
and their checkpoints. `handover` holds the notes for the next coordinator, beside the runs.

The folder is usually on a shared file system, which can fill up, fail or hang. So each of these
takes a change at once and in memory, and leaves the disk to a `runtime.writer.BackgroundWriter`.
The formats are stable: what an earlier release has stored must still open.
"""
