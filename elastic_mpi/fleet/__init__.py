"""Keeps the wanted number of sections submitted, on Slurm or on this machine."""
