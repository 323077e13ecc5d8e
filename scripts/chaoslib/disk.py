"""A disk that turns slow, full, hung or faulty, for all processes of a round at once.

Only root could mount such a file system, so each process wraps its own calls. They all look at one
symbolic link, whose target names the trouble. The troubles of `EVERYWHERE` strike the scheduler
file and all that is beside it, and the others only the state folder.
"""

import builtins
import errno
import io
import os
import random
import time

from chaoslib import ledger

FOLDER = "CHAOS_STATE_FOLDER"
LINK_ERROR = "CHAOS_LINK_ERROR"  # if set, the errno of every attempt to make a hard link
EVERYWHERE = ("full-everywhere", "faulty")
FAULTY_SHARE = 0.1  # of the calls on a faulty disk
DELAY = 0.3  # of each call on a slow disk
_CALLS = ("open", "stat", "listdir", "scandir", "mkdir", "rmdir", "unlink", "replace")
_CALLS_ON_OPEN_FILES = ("pwrite", "preadv", "fsync")


def spoil(trouble):
    os.symlink(trouble, _switch())


def mend():
    os.unlink(_switch())


def intercept():
    for name in _CALLS + _CALLS_ON_OPEN_FILES:
        setattr(os, name, _Troubled(getattr(os, name)))
    builtins.open = io.open = _Troubled(io.open)
    if LINK_ERROR in os.environ:
        os.link = _refuse_link


def _refuse_link(*_, **__):
    number = int(os.environ[LINK_ERROR])
    raise OSError(number, os.strerror(number))


def _switch():
    return f"{os.environ[FOLDER]}.trouble"


def _trouble():
    try:
        return os.readlink(_switch())
    except FileNotFoundError:
        return None


class _Troubled:
    """Not a function, which would become a method of a class that keeps it as an attribute."""

    def __init__(self, real):
        self._real, self.__name__ = real, real.__name__

    def __call__(self, *args, **kwargs):
        if args and (trouble := _trouble()) and _is_struck(args[0], trouble):
            if trouble == "faulty":
                _fail_at_times()
            elif not trouble.startswith("full"):
                _wait_out(trouble)
            elif self._needs_room(*args, **kwargs):
                self._refuse(*args)
        return self._real(*args, **kwargs)

    def _needs_room(self, path, mode="r", *_, **__):
        if self.__name__ == "open":
            if str(path).endswith(".lease") and os.path.exists(path):  # it never grows
                return False
            return mode & os.O_WRONLY if isinstance(mode, int) else set(mode) & set("wax")
        return self.__name__ == "pwrite" or (self.__name__ == "mkdir" and not os.path.exists(path))

    def _refuse(self, path, *args):
        ledger.write("met", trouble="full")
        if self.__name__ == "pwrite":  # a disk fills up in the middle of a write
            data, offset = args
            self._real(path, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _fail_at_times():
    if random.SystemRandom().random() < FAULTY_SHARE:  # tasks' own generator stays as it is
        ledger.write("met", trouble="faulty")
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def _wait_out(trouble):
    ledger.write("met", trouble=trouble)
    if trouble == "slow":
        time.sleep(DELAY)
    while _trouble() == "hung":
        time.sleep(0.05)


def _is_struck(file, trouble):
    try:
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
    except (OSError, TypeError):  # the call itself will say what is wrong
        return False
    if trouble in EVERYWHERE:
        folder, name = os.path.split(os.environ[FOLDER].removesuffix(".state"))
        return path.startswith((f"{folder}/{name}", f"{folder}/.{name}"))  # the second is a draft
    return f"{path}/".startswith(f"{os.environ[FOLDER]}/")
