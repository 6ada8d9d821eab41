"""The script that engines start as the OCI hook, with `python -I -S`.

The hook's code is in oci/hook.py, because Python caches a compiled module but compiles a script at every
start.
"""

import sys

if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 2)[0])

from vsysfs.oci.hook import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
