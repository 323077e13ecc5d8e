"""Makes users' text safe to show and bounded in size."""

from __future__ import annotations

import re

_ESCAPE_SEQUENCES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # These are colours and cursor movements.
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # These are window titles and links.
)
# These are all control codes but tab and newline, and those that reverse the direction of text.
_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Remove anything that a terminal would act on, and escape what UTF-8 cannot hold."""
    if text.isprintable():
        return text
    text = _ESCAPE_SEQUENCES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL_CODES.sub("", text).encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def shorten(text: str, limit: int) -> str:
    """Cut out the middle to fit `limit` characters, as a traceback's point is in its last line."""
    if len(text) <= limit:
        return text
    tail = (limit - 3) // 2
    return f"{text[: limit - 3 - tail]}...{text[len(text) - tail :]}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 worker" or "1,024 workers"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
