"""A stand-in for the daemon's mount, so that a test can choose any plan. It mirrors /sys but for some names.

Arguments: the mount point, the view's folder, and the hidden paths, relative to /sys.
"""

import errno
import os
import sys

import pyfuse3
import trio


class Mirror(pyfuse3.Operations):
    def __init__(self, folder, hidden):
        super().__init__()
        self._folder, self._hidden = folder, {f"/sys/{path}" for path in hidden}
        self._paths = [None, "/"]  # by inode number; the view's folder mirrors the root too

    async def getattr(self, inode, ctx=None):
        status, attributes = os.lstat(self._paths[inode]), pyfuse3.EntryAttributes()
        attributes.st_ino, attributes.st_mode, attributes.st_size = inode, status.st_mode, status.st_size
        return attributes

    async def lookup(self, parent_inode, name, ctx):
        name = os.fsdecode(name)
        path = "/sys/.." if name == self._folder else os.path.join(self._paths[parent_inode], name)
        path = path.replace("/sys/../", "/")
        if path in self._hidden or not os.path.lexists(path):
            raise pyfuse3.FUSEError(errno.ENOENT)
        if path not in self._paths:
            self._paths.append(path)
        return await self.getattr(self._paths.index(path))

    async def statfs(self, ctx):
        return pyfuse3.StatvfsData()

    async def readlink(self, inode, ctx):
        return os.fsencode(os.readlink(self._paths[inode]))

    async def opendir(self, inode, ctx):
        return inode

    async def readdir(self, fh, start_id, token):
        folder = self._paths[fh]
        names = [name for name in sorted(os.listdir(folder)) if f"{folder}/{name}" not in self._hidden]
        for number, name in enumerate(map(os.fsencode, names[start_id:]), start_id + 1):
            if not pyfuse3.readdir_reply(token, name, await self.lookup(fh, name, None), number):
                return


if __name__ == "__main__":
    options = {"fsname=vsysfs", "subtype=vsysfs", "allow_other", "ro"}
    pyfuse3.init(Mirror(sys.argv[2], sys.argv[3:]), sys.argv[1], options)
    print("mounted", flush=True)
    trio.run(pyfuse3.main)
