"""Loads a policy file. A mistake in it becomes one line that says what is wrong, and where."""

from pathlib import Path

from pydantic import ValidationError

from vsysfs.base.errors import BadInput
from vsysfs.policy.file.document import Malformed, read_document
from vsysfs.policy.file.files import check_size, read_limited
from vsysfs.policy.file.model import VERSION, Policy, PolicyFile
from vsysfs.policy.file.wording import MAX_QUOTED, Mistake, Place, quoted


def load_policy(path: Path) -> Policy:
    return parse_policy(read_policy(path), path)


def read_policy(path: Path) -> bytes:
    return read_limited(path, "policy")


def parse_policy(data: bytes, path: Path, topology_text: bytes | None = None) -> Policy:
    """Return the policy in `data`, or raise BadInput.

    `path` is for messages, and for finding the `topology` file unless `topology_text` stands in for that.
    """
    check_size(data, path, "policy")
    try:
        document = read_document(data)
    except Malformed as error:
        raise BadInput(f"{path}:{error.line}: {error}") from None
    if document.data is None:
        # An empty file is more likely being written than meant to drop every rule.
        raise BadInput(f"{path}:1: the policy is empty; one with no rules is `version: {VERSION}`")
    try:
        return Policy.model_validate(document.data, context=PolicyFile(path, document, topology_text))
    except ValidationError as error:
        place, problem = min(_mistakes(error), key=lambda mistake: document.line(mistake[0]))
        key = f"{_spelled(place)}: " if place else ""
        raise BadInput(f"{path}:{document.line(place)}: {key}{problem}") from None


def _mistakes(error: ValidationError) -> list[tuple[Place, str]]:
    found = []
    for detail in error.errors(include_input=False):
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, Mistake):
            found.append((detail["loc"] + cause.at, str(cause)))
        else:
            found.append((detail["loc"], "is missing" if detail["type"] == "missing" else detail["msg"]))
    return found


def _spelled(place: Place) -> str:
    """Return a place as messages write it, such as `views[0].rdma.exclude`."""
    text = ""
    for step in place:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += "." + (step if step.isprintable() and len(step) <= MAX_QUOTED else quoted(step))
    return text.removeprefix(".")
