"""Runs the checks of `elastic-mpi doctor`, which go beyond the cheap ones of every start.

Each check returns a `Finding`, which names the fix if there is trouble. `examination` runs the
checks in `mpi`, `network`, `speed` and `dask` on every rank, and merges their findings on the
first. With `--dask`, `dask` also starts `dask_trials` in another process, where they try the
installed Dask in the pool of `miniature`.

With `--sbatch`, `job_trial` submits the user's job script to a pool of its own. It runs `job_probe`
on the job's workers, rehearses a preemption, and has `job_findings` judge what it saw.
"""
