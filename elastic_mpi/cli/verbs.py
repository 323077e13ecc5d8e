"""The commands: where each is defined, and its line in `--help`."""

# Each verb is imported only when it is used, so that the light ones start at once.
VERBS = {
    "run": ("run:command", "Run a script against a pool that lasts as long as it does."),
    "map": ("map:command", "Run a command once for each row of a table."),
    "coordinator": ("coordinator:command", "Run a coordinator alone, with no MPI."),
    "launch": ("launch:command", "Wrap mpirun or srun so that the ranks get the job's warnings."),
    "wait": ("control:wait", "Block until the pool is live."),
    "scale": ("scale:command", "Change how many sections the fleet keeps."),
    "drain": ("control:drain", "Let a section finish its running tasks and leave."),
    "unban": ("control:unban", "Let sections use a banned host again."),
    "stop": ("control:stop", "End the pool and all its sections."),
    "discard": ("discard:command", "Delete the results that are kept for --resume."),
    "status": ("status:command", "Show the sections, the tasks and what churn has cost."),
    "tasks": ("tasks:tasks", "List the tasks that run, wait or have failed."),
    "explain": ("explain:command", "Show what a task is doing, or tell its or a section's story."),
    "logs": ("tasks:logs", "Show what a task or a section has printed."),
    "cancel": ("tasks:cancel", "End tasks, whatever they are doing."),
    "report": ("report:command", "Write the pool's history as an HTML page."),
    "doctor": ("doctor:command", "Check what commonly breaks start-up."),
}
