"""Finds sub-functions and representors, which lie in a PF's folder but belong to other adapters.

In switchdev mode a PF holds a representor for each VF and sub-function: an interface that is the end of that
function's wire in the card's switch.
"""

import re
from collections.abc import Mapping

from vsysfs.host.inventory import Function
from vsysfs.host.tree import Tree

_SUBFUNCTION = re.compile(r"\w+\.sf\.\d+")
#: A representor's `phys_port_name`. One that starts with a controller stands for a function of another host.
_REPRESENTOR = re.compile(r"(?P<controller>c\d+)?pf\d+(?P<kind>vf|sf)(?P<number>\d+)")


def subfunction_key(sys: Tree, address: str, folder: str) -> str:
    """Return a sub-function's adapter key.

    The number in its folder's name changes when it is made again; `sfnum` is the operator's.
    """
    number = sys.number(f"{folder}/sfnum")
    return f"{address}/{folder.rpartition('/')[2] if number is None else f'sf{number}'}"


def subfunctions(sys: Tree, physical: Function) -> dict[str, str]:
    """Return the adapter key of each of a PF's sub-functions, by its folder."""
    folders = (f"{physical.path}/{name}" for name in sys.names(physical.path) if _SUBFUNCTION.fullmatch(name))
    return {folder: subfunction_key(sys, physical.address, folder) for folder in folders}


def representors(sys: Tree, physical: Function, functions: Mapping[str, Function]) -> dict[str, str]:
    """Return, by a representor's folder, the key of the adapter that it stands for."""
    names = sys.names(net := f"{physical.path}/net")
    if len(names) < 2:
        return {}
    vfs = {f.vf_rank: f.address for f in functions.values() if f.physfn == physical.address}
    found = {}
    for name in names:
        if match := _REPRESENTOR.fullmatch(sys.text(f"{net}/{name}/phys_port_name") or ""):
            number = int(match["number"])
            key = vfs.get(number) if match["kind"] == "vf" else f"{physical.address}/sf{number}"
            found[f"{net}/{name}"] = key if key and not match["controller"] else physical.address
    return found
