"""Reads what the batch job is, and what it may use on this node.

`batch` recognises the batch system and runs its commands. `node_grants` reads the cores and memory
that PBS, LSF and Grid Engine have granted, and `shares` splits a node's allowance among its ranks.
`gpus` finds the GPUs. `job_steps` cancels the Slurm steps that tasks have started, `local_folders`
recognises paths that other nodes cannot see, and `log_files` reads a job's log.
"""
