"""A host whose shared file system fails or whose clock is wrong, for real processes."""

import contextlib
import errno
import os
import sys
import time
from pathlib import Path

_CALLS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.link"}
_watchers = []


def _audit(event, arguments):
    if event in _CALLS and isinstance(arguments[0], str | Path):
        for watcher in _watchers:
            watcher(event, str(arguments[0]), arguments)


sys.addaudithook(_audit)


@contextlib.contextmanager
def before_each_call(watcher):
    """Call `watcher(event, path, arguments)` before each call on a path. It may raise."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def fail(number):
    raise OSError(number, os.strerror(number))


class FaultyHost:
    """Give a process `env`, and its calls on the scheduler file and its neighbours are ours."""

    def __init__(self, folder, clock_ahead=0):
        self._folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        start = f"from harness.faulty_host import become\nbecome({str(folder)!r}, {clock_ahead})\n"
        (folder / "sitecustomize.py").write_text(start)
        self.env = {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}

    def calls(self):
        return (self._folder / "calls").read_text().splitlines()

    @contextlib.contextmanager
    def failing(self, number, within=""):
        """Fail the calls on paths that contain `within`. A full disk fails only for new files."""
        (self._folder / "fault").symlink_to(f"{number} {within}")
        yield
        (self._folder / "fault").unlink()


def become(folder, clock_ahead):
    def watch(event, path, arguments):
        if "scheduler.json" not in path:
            return
        number = 0
        with contextlib.suppress(FileNotFoundError):
            code, _, within = os.readlink(f"{folder}/fault").partition(" ")
            number = int(code) if within in path else 0
        is_new = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
        if number in (errno.ENOSPC, errno.EDQUOT) and (not is_new or os.path.exists(path)):
            number = 0
        with open(f"{folder}/calls", "a") as calls:
            print("failed" if number else "made", event, path, file=calls)
        if number:
            fail(number)

    _watchers.append(watch)
    if clock_ahead:
        true_time = time.time
        time.time = lambda: true_time() + clock_ahead
