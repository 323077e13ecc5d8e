"""Defines every setting, and how its value is read and written.

`settings` lists the settings, each with its default, its help text and its kind, and loads them
from flags, arguments and Dask's configuration. `values` has the kinds: each reads whatever a user
may write, and writes it back as the text of a flag for another process. `units` parses and formats
durations and sizes, for the settings and for all messages.

To add a setting, add a field to `Settings` and run tests/unit/project/test_docs.py, which rewrites
the tables of docs/reference.md.
"""
