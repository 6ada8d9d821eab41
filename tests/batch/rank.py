"""A rank that offers its argument in memory and in an open file, and reads another's, as MPI and UCX do."""

import ctypes
import os
import sys

PR_SET_PTRACER, ANYONE = 0x59616D61, -1

libc = ctypes.CDLL(None, use_errno=True)
libc.prctl(PR_SET_PTRACER, ctypes.c_long(ANYONE), 0, 0, 0)  # as Open MPI does, for kernels with Yama
mine, theirs = ctypes.create_string_buffer(sys.argv[1].encode(), 64), ctypes.create_string_buffer(64)
file = os.memfd_create("offer")
os.write(file, mine.value)
print(os.getpid(), ctypes.addressof(mine), file, flush=True)

pid, address, fd = map(int, input().split())
local, remote = ((ctypes.c_size_t * 2)(start, 64) for start in (ctypes.addressof(theirs), address))
one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
if libc.process_vm_readv(pid, local, one, remote, one, none) < 0:
    sys.exit(f"process_vm_readv: {os.strerror(ctypes.get_errno())}")
with open(f"/proc/{pid}/fd/{fd}") as shared:
    print(theirs.value.decode(), shared.read(), *sorted(os.listdir("/sys/class/infiniband")), flush=True)
sys.stdin.read()
