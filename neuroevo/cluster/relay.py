"""A filter for native output, run as a process of its own.

When a peer is lost, JAX ends the process from C++ with a page of log lines, and no Python code runs after that.
"""

import re
import signal
import sys

FATAL = b"Terminating process because the JAX distributed service"
LOG_LINE = re.compile(rb"[IWEF]\d{4} |\d{4}-\d\d-\d\d |WARNING: All log messages|\[Gloo\]")
CHATTER = re.compile(rb"coordination|[Gg]loo|InitializeLog")
MESSAGE = (
    "error: lost contact with another process of this run: it has ended, has frozen or never joined. The last "
    "checkpoint is intact. To go on, start `neuroevo resume` in every process."
)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # it ends when its input does
        signal.signal(number, signal.SIG_IGN)
    lost = muted = False
    for line in sys.stdin.buffer:
        if FATAL in line and not lost:
            print(MESSAGE, file=sys.stderr, flush=True)
            lost = True
        if LOG_LINE.match(line):  # an entry may go on for several lines
            muted = bool(CHATTER.search(line))
        if not (lost or muted or line.isspace()):
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()


if __name__ == "__main__":
    main()
