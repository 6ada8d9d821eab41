"""With this folder in PYTHONPATH, `python -m vsysfs run` first runs the script in BREAK_VIEW inside its view.

If OTHER_POLICY is set too, that file takes the place of its policy.
"""

import os
import sys

words = sys.orig_argv
if "vsysfs" in words and "run" in words and (script := os.environ.pop("BREAK_VIEW", "")):
    if policy := os.environ.get("OTHER_POLICY"):
        words[words.index("run") + 1] = policy
    at = words.index("--") + 1
    os.execv(sys.executable, [*words[:at], "sh", "-ec", f'{script}\nexec "$@"', "sh", *words[at:]])
