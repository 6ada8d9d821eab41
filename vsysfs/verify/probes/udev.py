"""Usage: udev.py SUBSYSTEM...

Prints, as JSON, the folder, subsystem, driver and PCI class of each device that libudev lists in these.
"""

import ctypes
import json
import os
import sys
from typing import Any


def main(subsystems: list[str]) -> None:
    try:
        library = ctypes.CDLL("libudev.so.1")
    except OSError:
        print("libudev.so.1 is not installed", file=sys.stderr)
        sys.exit(127)

    def call(name: str, *arguments: int | bytes, result: Any = ctypes.c_void_p) -> Any:
        function = getattr(library, f"udev_{name}")
        function.restype = result
        return function(*(ctypes.c_void_p(word) if isinstance(word, int) else word for word in arguments))

    def text(name: str, *arguments: int | bytes) -> str:
        return os.fsdecode(call(name, *arguments, result=ctypes.c_char_p) or b"")

    udev, found = call("new"), []
    search = call("enumerate_new", udev)
    for subsystem in subsystems:
        call("enumerate_add_match_subsystem", search, subsystem.encode())
    call("enumerate_scan_devices", search)
    entry = call("enumerate_get_list_entry", search)
    while entry:
        folder = text("list_entry_get_name", entry)
        if device := call("device_new_from_syspath", udev, os.fsencode(folder)):
            facts = text("device_get_subsystem", device), text("device_get_driver", device)
            found.append([folder, *facts, text("device_get_sysattr_value", device, b"class")])
        entry = call("list_entry_get_next", entry)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
