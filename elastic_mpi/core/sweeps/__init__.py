"""Decides which finished rows of `elastic-mpi map` still hold.

`named_files` judges a row by the files that its command names, which are facts about that row.
`surroundings` follows what all rows have in common: the folders that each of them names, and the
files and variables that a program may have read by itself. Both only compare stamps with stamps.
"""
