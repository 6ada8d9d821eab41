"""UCX's ucx_info: each transport on each device, with the speed by which UCX chooses among them."""

import re

from vsysfs.verify.program import ANY_GPU, Facts, Job, Question, Run, installed, output_of

_GPU_TRANSPORTS = ("cuda", "gaudi", "gdr", "rocm", "ze")


def ask(run: Run, job: Job) -> Facts:
    facts = {}
    for block in re.split(r"(?m)^# +(?=Transport: )", output_of(run, installed("ucx_info"), "-d"))[1:]:
        values = dict(reversed(re.findall(r"(?m)^#? *(\w[\w ]*): (.*)$", block)))  # the first of each key
        transport, device = values["Transport"], values.get("Device", "")
        name, _, port = device.partition(":")
        if re.match(r"cuda\d", name):  # a GPU's index, joined to an adapter that has a block of its own
            continue
        if "bandwidth" not in values:  # "< failed to open interface >"
            continue
        if transport.startswith(_GPU_TRANSPORTS):  # its speed is that of whichever GPU is the first
            facts[Question(f"the transport {transport}", (ANY_GPU,))] = "there"
            continue
        for key in ("bandwidth", "latency"):
            what = f"the {key} of {transport}" + (f" on port {port}" if port else "")
            facts[Question(what, (name,), about_place=key == "bandwidth")] = values.get(key, "not known")
    return facts
