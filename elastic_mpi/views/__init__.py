"""Shows a pool to people: `status`, `tasks`, `explain`, `logs`, `report` and `read_history`.

`source` reads the pool's history from its coordinator, or from the journal if none answers.
`overview` converts that history to the structs in `model`, which are public and may only grow.
Every view is drawn from them, so it looks the same for a live pool and for one that has crashed.
Only what runs and waits right now has to be asked of the coordinator.

`status`, `tasks`, `explain` and `logs` return lines that are built with `terminal`, which makes
users' text harmless. `report` fills the HTML page in `templates`, with the geometry from `charts`.
`words` has the phrases that they share, and `api` hands the model to Python.

Kept results are no part of the history. `kept_results` finds them in the state folder for
`read_results`, and `results` lays them out for the command of that name.
"""
