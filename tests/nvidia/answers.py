"""Asks NVIDIA's programs with the modules of `vsysfs verify`, wherever a test can run a command."""

import contextlib
import json
import re
import subprocess
import sys

from vsysfs.verify import runner
from vsysfs.verify.program import Job, Question, Result
from vsysfs.verify.programs import cuda, nvidia_smi


@contextlib.contextmanager
def running(sandbox, prefix, env, user=False):
    """Yield a function that runs commands behind a prefix, such as `vsysfs run POLICY --`, which starts once.

    The commands get `env`. Of that, the prefix gets only the job's choice of GPUs.
    """
    env = dict(env)
    choice = {name: env.pop(name) for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if name in env}
    argv = [*prefix, sys.executable, "-I", "-S", runner.__file__]
    process = sandbox.popen(argv, env=choice, user=user, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline(), f"{prefix} did not start"

    def run(command, variables):
        request = {"command": list(command), "variables": env | variables, "deadline": 60}
        print(json.dumps(request), file=process.stdin, flush=True)
        return Result(**json.loads(process.stdout.readline()))

    yield run
    process.communicate(timeout=60)


def answers_of(run, inventory, topology=True):
    """Return what `verify` asks, and the whole text of two reports that it does not read."""
    job = Job(inventory)
    facts = nvidia_smi.ask_list(run, job) | cuda.ask_devices(run, job)
    if topology:
        facts |= nvidia_smi.ask_topology(run, job)
    for words in (["-q"], ["nvlink", "-p"]):
        done = run(["nvidia-smi", *words], {})  # 555 asks the stand-in more about NVLinks than it knows
        assert "GPU" in done.output
        facts[Question(" ".join(words))] = re.sub("Timestamp.*", "", f"{done.output}{done.ending}")
    return facts


def differences(plain, viewed):
    """Return the questions that a view answers differently. It may lack only those about hidden devices."""
    assert viewed
    shown = {device for question in viewed for device in question.devices}
    expected = {question: answer for question, answer in plain.items() if shown.issuperset(question.devices)}
    return [
        (q, expected.get(q), viewed.get(q)) for q in expected | viewed if expected.get(q) != viewed.get(q)
    ]


def cuda_gpus(run, inventory):
    """Return the host's indexes of the GPUs that CUDA finds, in CUDA's order."""
    indexes = {gpu.address: gpu.index for gpu in inventory.gpus}
    return list(
        dict.fromkeys(indexes[question.devices[0]] for question in cuda.ask_devices(run, Job(inventory)))
    )
