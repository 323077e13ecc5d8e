"""Lists the verbs, each with the place where it is defined and its line in `--help`."""

# Each verb is imported only when it is used, so that the light ones start at once.
VERBS = {
    "run": ("run:command", "Start a pool, run a Python script on it, and stop it."),
    "map": ("map:command", "Run a command once for each row of a table."),
    "coordinator": ("coordinator:command", "Run a coordinator alone, with no MPI."),
    "launch": ("launch:command", "Wrap mpirun or srun, so that ranks hear of a preemption."),
    "wait": ("control:wait", "Wait until the pool is running."),
    "scale": ("scale:command", "Change how many sections the pool keeps submitted."),
    "keep-limit": ("control:keep_limit", "Change how much disk space the pool may use."),
    "drain": ("control:drain", "Let a section finish its running tasks and leave."),
    "unban": ("control:unban", "Let sections use a banned host again."),
    "stop": ("control:stop", "End the pool and all its sections."),
    "discard": ("discard:command", "Delete the results that are kept."),
    "status": ("status:command", "Show the sections, the progress and the compute lost."),
    "tasks": ("tasks:tasks", "List the tasks that run, wait or have failed."),
    "results": ("results:command", "List the results that are kept, with or without a pool."),
    "explain": ("explain:command", "Say why a task waits or failed, or why a section left."),
    "logs": ("tasks:logs", "Show what a task or a section has printed."),
    "cancel": ("tasks:cancel", "End tasks, whatever they are doing."),
    "report": ("report:command", "Write the pool's history as an HTML page."),
    "doctor": ("doctor:command", "Check that a pool can start here, or try a job script."),
}
