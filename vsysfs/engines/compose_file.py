"""Reads and writes Compose files, keeping their comments and quotes."""

import io

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from vsysfs.base.errors import BadInput, describe
from vsysfs.engines.files import Files
from vsysfs.engines.formats import ConfigFile, text_of

# Compose reads only the first of these that exists.
_OVERRIDES = [f"/{name}.override.{end}" for name in ("compose", "docker-compose") for end in ("yml", "yaml")]


def override_path(files: Files) -> str:
    return next((path for path in _OVERRIDES if files.read(path) is not None), _OVERRIDES[-1])


def read_compose(files: Files, path: str) -> ConfigFile:
    name = files.shown(path)
    try:
        data = _yaml().load(text_of(files, path))
    except (YAMLError, RecursionError) as error:
        raise BadInput(f"{name}: not valid YAML: {' '.join(describe(error).split())}") from None
    return ConfigFile(name, {} if data is None else data)


def write_compose(files: Files, path: str, document: ConfigFile) -> None:
    text = io.StringIO()
    old = text_of(files, path)
    if _yaml().load(old) is None and old.strip():  # it has only comments, which ruamel would drop
        print(old.rstrip(), file=text)
    _yaml().dump(document.data, text)
    files.write(path, text.getvalue())


def literal(text: str) -> str:
    """Return text in a form in which Compose expands no variable."""
    return text.replace("$", "$$")


def volume_targets(document: ConfigFile, service: str) -> set[tuple[str, str]]:
    """Return the source and the target of each of a service's volumes, in either of Compose's notations."""
    pairs = set()
    for volume in document.get(list, "services", service, "volumes") or ():
        if isinstance(volume, dict):
            pairs.add((str(volume.get("source")), str(volume.get("target"))))
        else:
            source, _, rest = str(volume).partition(":")
            pairs.add((source, rest.partition(":")[0]))
    return pairs


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml
