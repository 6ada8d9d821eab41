"""The socket on which a Slurm job's user asks the node's daemon about that job's own view.

It is an abstract Unix socket, because users may not enter the runtime folder. A request and its answer are
one JSON object each, and end where their sender stops writing.
"""

import json
import socket

from vsysfs.base.channel import Message, checked
from vsysfs.base.control import peer_of
from vsysfs.base.errors import Failure, describe
from vsysfs.base.runtime_dir import in_user_namespace

ADDRESS = "\0vsysfs-jobs"
_SECONDS = 40


class NoDaemon(Failure):
    """Nothing listens on the socket. A daemon opens it only once it has served a Slurm step."""


def ask_about_own_job(**request: str) -> Message:
    """Return the daemon's answer. Raises Failure."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_SECONDS)
        try:
            sock.connect(ADDRESS)
            # Any user may bind an abstract name, so check that root answers. Inside a user namespace we
            # cannot check, because the machine's root looks like any other user there.
            if peer_of(sock)[1] != 0 and not in_user_namespace():
                raise Failure("the process that answers for jobs here is not root's, and so not the daemon")
            sock.sendall(json.dumps(request).encode())
            sock.shutdown(socket.SHUT_WR)
            with sock.makefile("rb") as answer:
                return checked(json.load(answer))
        except ConnectionRefusedError:
            raise NoDaemon("no daemon serves Slurm's steps on this machine") from None
        except (OSError, ValueError) as error:
            raise Failure(f"the node's daemon did not answer ({describe(error)}); try again") from None
