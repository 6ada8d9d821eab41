"""The two ways in which sysfs writes a set of CPUs."""

import re
from collections.abc import Sequence


def cpu_list(cpus: Sequence[int]) -> str:
    """Return sorted CPUs as in `cpulist`: "0-3,8"."""
    runs: list[list[int]] = []
    for cpu in cpus:
        if runs and runs[-1][-1] == cpu - 1:
            runs[-1][1:] = [cpu]
        else:
            runs.append([cpu])
    return ",".join("-".join(map(str, run)) for run in runs)


def format_mask(cpus: Sequence[int], digits: int) -> str:
    """Return CPUs as in `cpumap`: "00,0000010f". A kernel writes as many digits as its CPUs can need."""
    text = f"{sum(1 << cpu for cpu in cpus):0{digits}x}"
    return ",".join(text[max(end - 8, 0) : end] for end in range(digits, 0, -8)[::-1])


def parse_mask(text: str) -> list[int]:
    """Return the CPUs in a mask, or raise ValueError. As in NCCL, each word is 32 bits, however short."""
    digits = "".join(word.strip().removeprefix("0x").zfill(8) for word in text.split(","))
    if not re.fullmatch("[0-9a-fA-F]+", digits):
        raise ValueError(f"not a mask of CPUs: {text!r}")
    bits = f"{int(digits, 16):b}"
    return [cpu for cpu, bit in enumerate(reversed(bits)) if bit == "1"]
