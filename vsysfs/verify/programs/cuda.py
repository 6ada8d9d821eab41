"""NVIDIA's libcuda: the GPUs that it finds, peer access between them, and a context on a job's GPUs."""

import json

from vsysfs.verify.program import Facts, Job, Question, Run, output_of_probe, pci_address


def ask_devices(run: Run, job: Job) -> Facts:
    return _facts(output_of_probe(run, "cuda", "devices"))


def ask_context(run: Run, job: Job) -> Facts:
    return _facts(output_of_probe(run, "cuda", "context", *(gpu.address for gpu in job.gpus)))


def _facts(output: str) -> Facts:
    lines = (json.loads(line) for line in output.splitlines() if line.startswith("["))
    return {Question(what, tuple(map(pci_address, gpus))): str(answer) for gpus, what, answer in lines}
