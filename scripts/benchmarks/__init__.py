"""The benchmarks behind scripts/benchmark.

`__main__` names the modules that are subcommands. Each of those runs its experiments and prints a
table through `report`. `testbed` starts the pools, and the other modules are experiments and
workloads.
"""
