"""IGNORED BLOCKED ORDINARY EXECUTABLE ARGV...: sets up these signals, and becomes the program."""

import os
import signal
import sys

if __name__ == "__main__":
    ignored, blocked, ordinary = ([int(n) for n in word.split(",") if n] for word in sys.argv[1:4])
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    for number in (*ordinary, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores those two
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[4], sys.argv[5:])
    except OSError as error:
        print(f"{sys.argv[4]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
