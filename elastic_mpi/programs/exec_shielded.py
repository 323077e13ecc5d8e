"""Sets up signals, and then becomes a program.

Usage: exec_shielded.py SHUT_OUT ORDINARY EXECUTABLE ARGV...

The first two arguments list signal numbers: those to ignore and block, and those to reset.
"""

import os
import signal
import sys

if __name__ == "__main__":
    shut_out, ordinary = ([int(n) for n in word.split(",") if n] for word in sys.argv[1:3])
    signal.pthread_sigmask(signal.SIG_BLOCK, shut_out)
    for number in shut_out:
        signal.signal(number, signal.SIG_IGN)
    for number in (*ordinary, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores those two.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[3], sys.argv[4:])
    except OSError as error:
        print(f"{sys.argv[3]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
