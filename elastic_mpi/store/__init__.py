"""Everything that a pool keeps in its state folder.

`folder` opens that folder and gives each coordinator a subfolder, called its run. In the run,
`journal` records what happened and what the tasks printed, and `results` keeps the values of tasks
and their checkpoints. `handover` holds the notes for the next coordinator, beside the runs.

The folder is usually on a shared file system, which can fill up, fail or hang. So each of these
takes a change at once and in memory, and leaves the disk to a `runtime.writer.BackgroundWriter`.

The formats are stable: what an earlier release has stored must still open. Each is described
beside its code:

    the state folder                  store/folder.py
    results and checkpoints           store/results/records.py, store/results/values.py
    the shards of shuffles            store/results/shards.py
    the journal                       store/journal/events.py
    the notes for a successor         store/handover.py
    the scheduler file, the epochs    transport/scheduler_file.py, transport/epochs.py
    the key                           transport/keys.py
    the output folder of `map`        sweep/folder.py
"""
