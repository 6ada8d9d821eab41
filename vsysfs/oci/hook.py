"""The OCI hook: `vsysfs-hook createRuntime | poststop | precreate`.

It runs for every container, as root, beside an untrusted image. So it only hands descriptors to the
daemon, and on the usual path it loads nothing but C modules: `json` and `socket` would triple its time.
Engines start it through vsysfs/hook.py. Its messages are those of base/protocol.py, written by hand.
"""

import _json
import _socket
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

USAGE = (
    "usage: vsysfs-hook createRuntime|poststop|precreate"
    " [--runtime-dir DIR] [--on-error fail|skip] [--view NAME] [--wait SECONDS]"
)
#: The seconds, beyond --wait, that we give a daemon that has accepted our connection. Its worker may have
#: died, and the replacement needs time to start.
_GRACE = 10
_WORK_SECONDS = 100


class _Scanner:
    """The settings that `_json.make_scanner` reads from its argument, in place of a `json.JSONDecoder`."""

    strict = True
    parse_float = parse_constant = float
    parse_int = int

    def __getattr__(self, hook: str) -> None:
        """Return None for every hook, including any that a newer Python adds, such as 3.15's `array_hook`."""


def _parse(data: bytes) -> "dict[str, Any]":
    try:
        value = _json.make_scanner(_Scanner())(data.decode().strip(), 0)[0]  # type: ignore[arg-type]
    except (StopIteration, RecursionError, SystemError):  # bad JSON gives the last if `json` is not loaded
        value = None
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def _options(args: list[str]) -> dict[str, str]:
    options = {"--runtime-dir": "", "--on-error": "fail", "--view": "", "--wait": "3", "stage": ""}
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=") if word.startswith("-") else ("stage", "=", word)
        if name not in options:
            raise ValueError(f"unknown option {name}")
        options[name] = value if equals else next(words, "")
    if options["stage"] not in ("createRuntime", "poststop", "precreate"):
        raise ValueError(f"unknown stage {options['stage']!r}")
    if options["--on-error"] not in ("fail", "skip") or not options["--wait"].replace(".", "", 1).isdecimal():
        raise ValueError("--on-error takes fail or skip, and --wait a number")
    return options


def _receive(sock: _socket.socket, timeout: float) -> "dict[str, Any]":
    sock.settimeout(max(timeout, 0.1))
    data, size = b"", 4
    while len(data) < size:
        if not (chunk := sock.recv(size - len(data))):
            raise ConnectionResetError(0, "it hung up")
        data += chunk
        if len(data) == 4:
            size += int.from_bytes(data, "big")
    return _parse(data[4:])


def _ask(folder: str, fields: dict[str, str], fds: list[int], wait: float) -> "dict[str, Any]":
    """Return the daemon's answer, or an error if there is none. Asks again if its worker dies meanwhile."""
    quote = _json.encode_basestring_ascii
    body = ("{" + ",".join(f"{quote(key)}:{quote(value)}" for key, value in fields.items()) + "}").encode()
    packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else []
    start = since = time.monotonic()
    while True:
        sock, connected = _socket.socket(_socket.AF_UNIX), False
        try:
            sock.settimeout(wait + _GRACE)
            posix.chdir(folder)  # a socket's address holds only 108 bytes
            sock.connect("control.sock")
            connected = True
            try:  # noqa: SIM105
                sock.sendmsg([len(body).to_bytes(4, "big") + body], rights)
            except BrokenPipeError:
                pass  # the daemon may have refused us and hung up; read why below
            reply = _receive(sock, wait + _GRACE)
            return _receive(sock, _WORK_SECONDS) if "working" in reply else reply
        except OSError as error:
            if connected:  # the worker died during our call, so start the wait anew for its replacement
                since = time.monotonic()
            may_pass = isinstance(error, (FileNotFoundError, ConnectionError, BlockingIOError))
            if not may_pass or time.monotonic() > min(since + wait, start + _WORK_SECONDS):
                return {"error": f"no daemon answers in {folder} ({error.strerror or error})"}
            time.sleep(0.05)
        finally:
            sock.close()


def _pidfd_open(pid: int) -> int:
    if hasattr(posix, "pidfd_open"):
        return posix.pidfd_open(pid)
    from vsysfs.base.pidfd import pidfd_open  # imported late: it doubles the hook's time

    return pidfd_open(pid)


def _run(options: dict[str, str], data: bytes) -> int:
    stage, wait = options["stage"], float(options["--wait"])
    state = _parse(data)
    if not options["--runtime-dir"]:
        from vsysfs.base.runtime_dir import default_runtime_dir

        options["--runtime-dir"] = default_runtime_dir()
    folder = options["--runtime-dir"]
    folder = folder if folder.startswith("/") else f"{posix.getcwd()}/{folder}"
    if stage == "precreate":
        from vsysfs.oci.precreate import precreate

        return precreate(
            state, folder, options["--on-error"], lambda fd: _ask(folder, {"op": "grant"}, [fd], wait)
        )

    if stage == "poststop":  # a config may name this stage, but the daemon sees each exit by itself
        return 0

    fields = {"id": str(state["id"]), "bundle": str(state.get("bundle", ""))}
    if fields["bundle"] == "/":
        # crun reports its working folder as the bundle, but changes to "/" when it makes nodes for a user
        # namespace. Its child is still in the bundle, and has run nothing of the image yet.
        state["bundle"] = fields["bundle"] = posix.readlink(f"/proc/{state['pid']}/cwd")
    try:
        config = posix.open(f"{fields['bundle']}/config.json", posix.O_RDONLY)
    except OSError as error:
        if options["--on-error"] == "fail":
            raise
        from vsysfs.oci.fallback import start_unfiltered

        return start_unfiltered(fields["id"], f"{error.filename}: {error.strerror}")
    fds = [_pidfd_open(state["pid"]), config]
    reply = _ask(folder, {"op": "attach", "view": options["--view"], **fields}, fds, wait)
    if "error" not in reply:
        return 0
    from vsysfs.oci.fallback import without_view

    return without_view(state, config, reply, options["--on-error"])


def _complain(text: str, code: int) -> int:
    from vsysfs.base.text import printable

    print(f"vsysfs-hook: {printable(text)}", file=sys.stderr)
    return code


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(USAGE)
        return
    try:
        options = _options(sys.argv[1:])
    except ValueError as error:
        sys.exit(_complain(f"{error}; {USAGE}", 2))
    try:
        code = _run(options, sys.stdin.buffer.read())
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        code = _complain(f"standard input is not what {options['stage']} gets ({error})", 2)
    except OSError as error:
        code = _complain(f"{error.filename or 'the container'}: {error.strerror}", 1)
    sys.stdout.flush()
    posix._exit(code)  # skips the interpreter's tear-down
