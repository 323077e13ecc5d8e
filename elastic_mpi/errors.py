"""Defines the error whose message is meant for the user."""

CRLF_ADVICE = (
    "ends in a carriage return, so the job script has Windows (CRLF) line ends. "
    "Convert it with dos2unix or sed -i 's/\\r$//'"
)


class ElasticMPIError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""
