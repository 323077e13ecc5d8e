"""Checks a machine before a pool starts on it.

`obstacles` finds what would stop a server, and `surroundings` what would only make it work worse.
`refusal` prints a problem once for a whole section.
"""
