"""Finds errors that the pool logged and survived, in this process and in the logs of others."""

import logging
import re

_OWN_WORDS = re.compile(
    r"met an internal error|The journal dropped a malformed"
    r"|Error transitioning|Plugin failed with exception"
)
_TRACEBACK = re.compile(r"^Traceback .*\n((?: .*\n)+)(.*)", re.MULTILINE)
_COORDINATORS = re.compile(r"/elastic_mpi/(coordinator|core|engine/scheduler)/")
# Dask logs these, through our overrides too, when a peer dies or a client's request is wrong.
_NOT_INTERNAL = re.compile(r"CommClosedError|CancelledError|TimeoutError|OSError|ElasticMPIError")


def errors_in(log):
    found = [line for line in log.splitlines() if _OWN_WORDS.search(line)]
    for frames, error in _TRACEBACK.findall(log):
        if _COORDINATORS.search(frames) and not _NOT_INTERNAL.search(error):
            found.append(frames + error)
    return found


class InternalErrors(logging.Handler):
    LOGGERS = ("elastic_mpi", "distributed", "asyncio", "tornado")

    def __init__(self, folder):
        super().__init__()
        self._folder, self._logged = folder, []

    def __enter__(self):
        for name in self.LOGGERS:
            logging.getLogger(name).addHandler(self)
        return self

    def __exit__(self, *_):
        for name in self.LOGGERS:
            logging.getLogger(name).removeHandler(self)

    def emit(self, record):
        if record.levelno >= logging.WARNING or record.exc_info:
            self._logged += errors_in(self.format(record) + "\n")

    def found(self):
        logs = [path for ending in ("*.log", "*.out") for path in self._folder.rglob(ending)]
        texts = (path.read_text(errors="replace") for path in logs if path.is_file())
        return self._logged + [error for text in texts for error in errors_in(text)]

    def expected(self):
        """For a test that causes one on purpose: those logged in this process so far."""
        logged, self._logged = self._logged, []
        return logged
