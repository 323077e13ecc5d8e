"""Errors that are meant for people."""


class ElasticMPIError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""
