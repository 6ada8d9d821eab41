"""libfabric's fi_info: the endpoints that each provider offers on each device."""

import re
import socket

from vsysfs.verify.compare import names_of
from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of

#: A provider adds one of these to an adapter's name, to name one of its domains.
_SUFFIX = re.compile(r"-(dgram|dgrm|rdm|xrc)$")
#: These make PSM3 name each adapter. It would leave out all but the fastest, or join them under one name.
_EACH_ADAPTER = {"PSM3_NIC_SPEED": "any", "PSM3_MULTIRAIL": "0"}


def ask(run: Run, job: Job) -> Facts:
    """Read the domains that are named after one adapter or network interface.

    Any other, such as "ucx" or "hfi1_0;hfi1_1", stands for all the adapters, and changes when one is hidden.
    """
    adapters = {name for adapter in job.inventory.adapters for name in names_of(adapter)}
    interfaces = {name for _, name in socket.if_nameindex()}
    text = output_of(run, installed("fi_info"), variables=_EACH_ADAPTER)
    endpoints: dict[Question, set[str]] = {}
    for block in re.split(r"(?m)^(?=provider: )", text)[1:]:
        values = dict(re.findall(r"(?m)^ *(\w+): (.*)$", block))
        provider, device = values["provider"], _SUFFIX.sub("", values["domain"])
        # PSM3 turns to the interfaces only where it finds no adapter.
        if device in adapters or (device in interfaces and not provider.startswith("psm3")):
            question = Question(f"what {provider} offers", (device,))
            endpoints.setdefault(question, set()).add(f"{values['type']} on {values['fabric']}")
    return {question: ", ".join(sorted(offered)) for question, offered in endpoints.items()}
