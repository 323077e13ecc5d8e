"""Makes a section of the ranks of one launcher, before any worker starts.

`world` lets the ranks meet, which is a section's only use of MPI. It gives each rank its cores and
GPUs from `slots`, and asks `preflight` for anything that would stop the section later, so that the
job fails at once and names the fix.
"""
