"""One hash seed for the whole pool. Every rank imports this twice, so it imports nothing heavy."""

import os
import sys

# The Nanny's value. With one seed, all workers agree on hash() and on the order of a set.
HASH_SEED = "6640"


def restart_if_needed() -> None:
    """Python reads its hash seed only as it starts. The user's own value wins."""
    if "PYTHONHASHSEED" not in os.environ:
        environment = os.environ | {"PYTHONHASHSEED": HASH_SEED}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
