"""Lists a sysfs folder without missing a name while devices come and go."""

import os

from vsysfs.base.errors import raise_if_exhausted

_MAX_RELISTINGS = 8


def list_whole(folder: int) -> list[str]:
    """Return a folder's names, in no order. A name that was removed meanwhile may be among them.

    If the name that sysfs has just listed is removed or renamed, sysfs may skip the next one. Removing one
    virtual function could thus hide another job's adapter. So we list until two listings in a row agree. If
    they never do, we return every name that we saw.
    """
    seen: set[str] = set()
    last = _list(folder)
    for _ in range(_MAX_RELISTINGS):
        names = _list(folder)
        if names == last:
            return names
        seen.update(last, names)
        last = names
    return sorted(seen)


def _list(folder: int) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise_if_exhausted(error)
        raise
