"""NVIDIA's NCCL: an all-reduce over a job's GPUs, and what NCCL logs of its rings and adapters.

The ranks are on one node, so their data passes through no adapter. NCCL still opens the adapters, places
them, and decides whether it would use GPUDirect RDMA.
"""

import re

from vsysfs.verify.program import Facts, Failed, Job, Question, Run, output_of_probe

#: What makes NCCL log its decisions.
LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,GRAPH,NET,P2P,SHM"}


def ask(run: Run, job: Job) -> Facts:
    """Run an all-reduce.

    Both sides get the variables that name the job's ports, so NCCL numbers them alike.
    """
    gpus = [gpu.address for gpu in job.gpus]
    variables = {**job.port_variables, **LOGGING, "NCCL_DEBUG_FILE": "/dev/stdout"}
    log = output_of_probe(run, "cuda", "all-reduce", *gpus, variables=variables)
    if not graphs_in(log):
        raise Failed("logs no rings that vsysfs can read")
    facts = {Question("the sum", (gpu,)): "right" for gpu in gpus}  # or the probe would have failed
    # A plugin, as for EFA, has this line too: "NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'"
    for state, adapter in re.findall(r"GPU Direct RDMA (\w+) for HCA \d+ '([^']+)'", log):
        facts[Question("GPUDirect RDMA", tuple(adapter.split("+")))] = state.lower()
    facts[Question("the list of adapters")] = ", ".join(adapters_in(log).values()) or "empty"
    by_place = {
        "the choice of GPUDirect RDMA": set(re.findall(r"GPU Direct RDMA (\w+ for GPU \w+ / HCA \w+)", log)),
        "the plan of rings and trees": graphs_in(log),
        "the order of the rings": set(re.findall(r"(?m)Channel \d+/\d+ : +([\d ]*\d) *$", log)),
    }
    for what, lines in by_place.items():
        facts[Question(what, about_place=True)] = "; ".join(sorted(lines)) or "none"
    for sender, receiver, way in sorted(transports_in(log)):
        facts[Question("the transport", (gpus[int(sender)], gpus[int(receiver)]), about_place=True)] = way
    return facts


def graphs_in(log: str) -> set[str]:
    """Return a line for each kind of ring and tree that NCCL found, with its channels and bandwidth."""
    return set(re.findall(r"Pattern \d.*", log))


def transports_in(log: str) -> set[tuple[str, str, str]]:
    """Return the ways within a node: from a rank, to a rank, and "P2P" or "SHM"."""
    # "Channel 00/0 : 1[1] -> 0[0] via P2P/direct pointer"
    return set(re.findall(r"Channel \S+ : (\d+)\S+ -> (\d+)\S+ via (P2P|SHM)", log))


def adapters_in(log: str) -> dict[str, str]:
    """Return the adapters by NCCL's numbers, such as "mlx5_2", or "mlx5_8+mlx5_9" if it fused them."""
    # "NET/IB : Using [0]mlx5_2:1/IB [1]mlx5_3:1/IB"
    listed = re.findall(r" \[(\d+)\]=?([^/ ]+)/", " ".join(re.findall(r"NET/IB : Using.*", log)))
    fused = re.findall(r"Made virtual device \[(\d+)\] name=(\S+)", log)
    return {number: "+".join(sorted(name.removesuffix(":1").split("+"))) for number, name in fused + listed}
