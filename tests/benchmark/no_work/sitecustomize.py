"""With this folder in PYTHONPATH, a worker judges each path and reads each value once, and then repeats that.

Its answers go stale, so it is good only for measuring what the requests themselves cost.
"""

import sys
from functools import cache
from types import SimpleNamespace


def repeat_answers():
    from vsysfs.fs.served import ServedView
    from vsysfs.view.paths import join

    verdicts, listings = {}, {}  # shared by the views that have the same GPUs

    async def verdict(served, path):
        key = served.view.scope.assignment.gpus, path
        if key not in verdicts:
            found = served.view.verdict(path)
            file = found.file and SimpleNamespace(
                read=cache(found.file.read),
                read_whole=found.file.read_whole,
                may_block=False,
                depends_on_reader=False,
            )
            verdicts[key] = found._replace(file=file)
        return verdicts[key]

    async def children(served, path):
        key, own = (served.view.scope.assignment.gpus, path), vars(served).setdefault("own_listings", {})
        if key not in listings:
            listings[key] = served.view.children(path)
        if path not in own:
            own[path] = [served.remember(join(path, name), found) for name, found in listings[key].items()]
        return own[path]

    assert {"verdict", "children"} <= vars(ServedView).keys()
    ServedView.verdict, ServedView.children = verdict, children
    print("this worker repeats its answers", file=sys.stderr)


if "vsysfs.daemon.worker" in " ".join(sys.orig_argv):
    repeat_answers()
