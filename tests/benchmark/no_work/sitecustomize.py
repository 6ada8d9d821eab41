"""With this folder in PYTHONPATH, a worker repeats its first verdict on a path and its first listing.

It still reads each value afresh, as vsysfs promises. Its other answers go stale, so it is good only for
measuring what no tuning of the rules could save.
"""

import sys


def repeated(method):
    answers = {}

    async def repeat(served, path):
        if (served, path) not in answers:
            answers[served, path] = await method(served, path)
        return answers[served, path]

    return repeat


if "vsysfs.daemon.worker" in " ".join(sys.orig_argv):
    from vsysfs.fs.served import ServedView

    ServedView.verdict, ServedView.children = repeated(ServedView.verdict), repeated(ServedView.children)
    print("this worker repeats its answers", file=sys.stderr)
