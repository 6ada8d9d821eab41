"""One task of a job, on each of two nodes: `ranks.py FOLDER TASK`. judge.py runs it, in a view or outside.

FOLDER/job.json describes the job. The nodes are two processes that see the same /sys, and a rank is a thread.
Each rank joins the communicator, and connects to its twin on the other node. NCCL's logs go to FOLDER.
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

NODES = 2
DEADLINE_SECONDS = 120
NCCL_INT8 = 0


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Task:
    """A task on one node. Tasks learn of each other through files in the job's folder."""

    def __init__(self, folder, node, task):
        self.folder, self.node = folder, node
        job = json.loads((folder / "job.json").read_text())
        self.gpus = job["gpus"]  # the addresses of a node's ranks' GPUs
        self.own_gpus = job["tasks"][task]
        self.ranks_per_node = len(self.gpus)
        self.ranks = NODES * self.ranks_per_node

        os.environ["NCCL_HOSTID"] = f"node{node}"
        os.environ["NCCL_DEBUG_FILE"] = str(folder / f"node{node}-task{task}.log")
        self.doubles = ctypes.CDLL("libcuda-double.so")
        self.nccl = ctypes.CDLL(job["library"])
        self.doubles.redirect_cuda_runtime(ctypes.c_void_p(self.nccl._handle))

    def rank_of(self, gpu):
        return self.node * self.ranks_per_node + self.gpus.index(gpu)

    def run(self):
        """Return once every rank of the job has connected: until then the others need this task."""
        id_file = self.folder / "id"
        if 0 in map(self.rank_of, self.own_gpus):
            made = UniqueId()
            self.call("ncclGetUniqueId", ctypes.byref(made))
            id_file.with_suffix(".new").write_bytes(made)
            id_file.with_suffix(".new").rename(id_file)
        self.wait_until(id_file.exists)
        unique_id = UniqueId.from_buffer_copy(id_file.read_bytes())
        for gpu in self.own_gpus:
            threading.Thread(target=self.run_rank, args=(gpu, unique_id)).start()
        self.wait_until(lambda: len(list(self.folder.glob("connected-*"))) == self.ranks)

    def run_rank(self, gpu, unique_id):
        rank = self.rank_of(gpu)
        twin = (rank + self.ranks_per_node) % self.ranks
        if self.doubles.choose_gpu(gpu.encode()):
            self.fail(f"CUDA lacks the GPU {gpu}")
        communicator = ctypes.c_void_p()
        self.call("ncclCommInitRank", ctypes.byref(communicator), self.ranks, unique_id, rank)
        buffer = ctypes.create_string_buffer(8)
        self.call("ncclGroupStart")
        for transfer in ("ncclSend", "ncclRecv"):
            self.call(transfer, buffer, ctypes.c_size_t(len(buffer)), NCCL_INT8, twin, communicator, None)
        self.call("ncclGroupEnd")
        (self.folder / f"connected-{rank}").touch()

    def call(self, function, *arguments):
        if error := getattr(self.nccl, function)(*arguments):
            self.fail(f"{function} returned {error}: see the logs in {self.folder}")

    def fail(self, message):
        print(message, file=sys.stderr, flush=True)
        (self.folder / "failed").touch()
        os._exit(1)

    def wait_until(self, condition):
        while not condition():
            if (self.folder / "failed").exists():
                os._exit(1)
            time.sleep(0.02)


def main(folder, task):
    other_node = os.fork()
    signal.alarm(DEADLINE_SECONDS)
    Task(Path(folder), node=0 if other_node else 1, task=int(task)).run()
    if other_node:
        os.waitpid(other_node, 0)
    os._exit(0)  # No kernel ran, so NCCL would wait for the transfers for ever.


if __name__ == "__main__":
    main(*sys.argv[1:])
