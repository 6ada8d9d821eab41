"""Usage: cuda.py devices | context ADDRESS... | all-reduce ADDRESS...

Calls CUDA's driver library, and for the last NCCL too. It uses no GPU but those at the addresses. Each fact
is a line of JSON: the addresses of the GPUs that it is about, what it is, and the answer.
"""

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from itertools import permutations
from typing import NoReturn

#: Numbers of `CUdevice_attribute`. An older driver does not know the later ones, and says so on both sides.
_ATTRIBUTES = {
    "the number of multiprocessors": 16,
    "the compute mode": 20,
    "the major compute capability": 75,
    "the minor compute capability": 76,
    "support for GPUDirect RDMA": 116,
    "support for DMA-BUF": 124,
    "support for fabric handles": 128,
    "its memory's NUMA node": 131,
    "support for multicast": 132,
}
_VALUES = 1 << 18  # in each GPU's buffer
_BYTES = c_size_t(_VALUES * ctypes.sizeof(c_float))
_NCCL_FLOAT, _NCCL_SUM = 7, 0


def _leave(status: int, message: str = "") -> NoReturn:
    """Exit without the libraries' tear-down, which can hang after an error. The kernel frees all."""
    ctypes.CDLL(None).fflush(None)
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


class Library:
    """A library whose functions return 0 or an error's number. An error ends the process."""

    def __init__(self, name: str) -> None:
        try:
            self.functions = ctypes.CDLL(name)
        except OSError:
            _leave(127, f"{name} is not on the library path")

    def __call__(self, function: str, *arguments: object) -> None:
        if error := getattr(self.functions, function)(*arguments):
            _leave(1, f"{function} returns the error {error}")


def _say(gpus: Sequence[str], what: str, answer: object) -> None:
    print(json.dumps([gpus, what, answer]), flush=True)


def find_gpus(cuda: Library) -> dict[str, int]:
    """Return CUDA's handle for each GPU that it finds, by address."""
    cuda("cuInit", 0)
    count, device, address, found = c_int(), c_int(), ctypes.create_string_buffer(32), {}
    cuda("cuDeviceGetCount", byref(count))
    for index in range(count.value):
        cuda("cuDeviceGet", byref(device), index)
        cuda("cuDeviceGetPCIBusId", address, len(address), device)
        domain, _, rest = address.value.decode().lower().partition(":")
        found[f"{int(domain, 16):04x}:{rest}"] = device.value
    return found


def describe(cuda: Library, gpus: dict[str, int]) -> None:
    value = c_int()
    for address, device in gpus.items():
        for what, number in _ATTRIBUTES.items():
            error = cuda.functions.cuDeviceGetAttribute(byref(value), number, device)
            _say([address], what, f"the error {error}" if error else value.value)
    for pair in permutations(gpus, 2):
        error = cuda.functions.cuDeviceCanAccessPeer(byref(value), *(gpus[address] for address in pair))
        _say(pair, "peer access", f"the error {error}" if error else "on" if value.value else "off")


class Buffer:
    """Memory on one GPU, in its primary context, filled with one value."""

    def __init__(self, cuda: Library, device: int, value: float) -> None:
        self._cuda, self._context, self.pointer = cuda, c_void_p(), c_void_p()
        cuda("cuDevicePrimaryCtxRetain", byref(self._context), device)
        cuda("cuCtxSetCurrent", self._context)
        cuda("cuMemAlloc_v2", byref(self.pointer), _BYTES)
        cuda("cuMemcpyHtoD_v2", self.pointer, bytes(c_float(value)) * _VALUES, _BYTES)

    def require(self, value: float, otherwise: str) -> None:
        """Wait for the GPU, and end the process with the message unless the memory is filled with `value`."""
        copy = ctypes.create_string_buffer(_BYTES.value)
        self._cuda("cuCtxSetCurrent", self._context)
        self._cuda("cuCtxSynchronize")
        self._cuda("cuMemcpyDtoH_v2", copy, self.pointer, _BYTES)
        if copy.raw != bytes(c_float(value)) * _VALUES:
            _leave(1, otherwise)


def make_contexts(cuda: Library, gpus: dict[str, int]) -> None:
    for address, device in gpus.items():
        Buffer(cuda, device, 1.5).require(1.5, f"memory comes back changed from the GPU {address}")
        _say([address], "a copy to its memory and back", "right")


def all_reduce(cuda: Library, nccl: Library, devices: Sequence[int]) -> None:
    """Sum a buffer over the GPUs, with a rank for each. A GPU's handle is also its number for NCCL."""
    ranks = len(devices)
    buffers = [Buffer(cuda, device, 1 + rank) for rank, device in enumerate(devices)]
    communicators = (c_void_p * ranks)()
    nccl("ncclCommInitAll", communicators, ranks, (c_int * ranks)(*devices))
    nccl("ncclGroupStart")
    for buffer, communicator in zip(buffers, communicators, strict=True):
        data = buffer.pointer, buffer.pointer, c_size_t(_VALUES), _NCCL_FLOAT
        nccl("ncclAllReduce", *data, _NCCL_SUM, c_void_p(communicator), None)
    nccl("ncclGroupEnd")
    for buffer in buffers:
        buffer.require(ranks * (ranks + 1) // 2, "the all-reduce gives a wrong sum")


def main(task: str, *addresses: str) -> None:
    nccl = Library("libnccl.so.2") if task == "all-reduce" else None
    cuda = Library("libcuda.so.1")
    gpus = find_gpus(cuda)
    if missing := [address for address in addresses if address not in gpus]:
        _leave(1, f"CUDA does not find the GPU {missing[0]}")
    chosen = {address: gpus[address] for address in addresses}
    if nccl:
        all_reduce(cuda, nccl, list(chosen.values()))
    elif task == "context":
        make_contexts(cuda, chosen)
    else:
        describe(cuda, gpus)
    _leave(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
