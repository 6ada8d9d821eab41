"""A short-lived process that copies invalidations from standard input to the kernel, on standard output.

An invalidation waits for lookups in its folder. A worker that was killed while sending one would never exit.
"""

import os
import sys


def main() -> None:
    data = memoryview(sys.stdin.buffer.read())
    while data:
        size = int.from_bytes(data[:4], sys.byteorder)
        try:  # noqa: SIM105
            os.write(1, data[:size])
        except FileNotFoundError:
            pass  # the kernel had forgotten it already
        data = data[size:]
