"""Gives the whole pool one hash seed. Every rank imports this twice, so it stays light."""

import os
import sys

# This is the Nanny's value. With one seed, all workers agree on hash() and the order of a set.
HASH_SEED = "6640"


def restart_if_needed() -> None:
    """Restart Python with the seed, which it reads only as it starts. The user's own value wins."""
    if "PYTHONHASHSEED" not in os.environ:
        environment = os.environ | {"PYTHONHASHSEED": HASH_SEED}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
