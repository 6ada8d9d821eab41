"""AMD's rocm-smi: each GPU or partition, with its identity and its NUMA node."""

import json

from vsysfs.verify.program import Facts, Job, Question, Run, installed, output_of, pci_address

_OPTIONS = ("--showbus", "--showproductname", "--showuniqueid", "--showtoponuma", "--json")


def ask(run: Run, job: Job) -> Facts:
    text = output_of(run, installed("rocm-smi"), *_OPTIONS)
    cards = [card for line in text.splitlines() if line.startswith("{") for card in json.loads(line).values()]
    facts = {}
    for card in (card for card in cards if "PCI Bus" in card):
        # It writes a partition's number in the place of the function's.
        slot, _, partition = pci_address(card["PCI Bus"]).rpartition(".")
        for key, value in card.items():
            what = key if partition == "0" else f"{key} of partition {partition}"
            facts[Question(what, (f"{slot}.0",), about_place="Numa" in key)] = str(value)
    return facts
