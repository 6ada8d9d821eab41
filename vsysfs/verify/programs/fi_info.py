"""libfabric's fi_info: the endpoints that each provider offers on each device."""

import re

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of

#: A provider adds one of these to an adapter's name, to name one of its domains.
_SUFFIX = re.compile(r"-(dgram|dgrm|rdm|xrc)$")
#: These providers have one domain for all their adapters. It names no adapter, so it cannot be compared.
_NAMELESS = ("psm2", "psmx2", "psm3", "autoselect_one")


def ask(run: Run, job: Job) -> Facts:
    endpoints: dict[Question, set[str]] = {}
    for block in re.split(r"(?m)^(?=provider: )", output_of(run, installed("fi_info")))[1:]:
        values = dict(re.findall(r"(?m)^ *(\w+): (.*)$", block))
        domain = values["domain"]
        if ";" not in domain and not domain.startswith(_NAMELESS):  # PSM3 lists several adapters with ";"
            question = Question(f"what {values['provider']} offers", (_SUFFIX.sub("", domain),))
            endpoints.setdefault(question, set()).add(f"{values['type']} on {values['fabric']}")
    return {question: ", ".join(sorted(offered)) for question, offered in endpoints.items()}
