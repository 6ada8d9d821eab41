"""The base of the policy's models. A section has keys, and each key a reader, a description and a schema."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, PlainValidator, model_validator

from vsysfs.policy.file.values import Reader, Schema, either, refusal
from vsysfs.policy.file.wording import Mistake, near_match


@dataclass(frozen=True, eq=False)
class Key:
    """Annotates a field of a `Section`, which pydantic then validates with `reader`."""

    reader: Reader[object]
    description: str
    #: Whether the key may have no value, as when its items are commented out. It then counts as left out.
    may_be_empty: bool = False

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> Any:
        return PlainValidator(self.reader.read).__get_pydantic_core_schema__(source, handler)

    @property
    def schema(self) -> Schema:
        schema = either(self.reader.schema, {"type": "null"}) if self.may_be_empty else self.reader.schema
        return {"description": self.description, **schema}


class Section(BaseModel):
    """A mapping in a policy. It is frozen, and refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def allowed_keys(cls) -> dict[str, Key]:
        return {field.alias or name: field.metadata[0] for name, field in cls.model_fields.items()}

    @classmethod
    def reader(cls) -> Reader[Self]:
        # Beside a bare $ref, draft 7 would ignore a key's description.
        return Reader(cls.model_validate, {"allOf": [{"$ref": f"#/definitions/{cls.__name__}"}]})

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if isinstance(data, cls):
            return data
        keys = cls.allowed_keys()
        if not isinstance(data, dict):
            raise refusal(data, f"`key: value` pairs, with the keys {', '.join(keys)}")
        for key in data:
            if key not in keys:
                hint = "; a space must follow the colon" if ":" in key else near_match(key, keys)
                raise Mistake(f"unknown key; allowed: {', '.join(keys)}{hint}", key)
        return {key: value for key, value in data.items() if value is not None or not keys[key].may_be_empty}


def json_schema(top: type[Section]) -> Schema:
    """Return the JSON Schema that editors use for a file whose top level is the section `top`."""
    definitions = {section.__name__: _object(section) for section in _leaves(Section) if section is not top}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "vsysfs policy"}
    return {**head, **_object(top), "definitions": definitions}


def _leaves(section: type[Section]) -> Iterator[type[Section]]:
    """Yield the sections that a policy can hold, and not their base classes."""
    for child in section.__subclasses__():
        yield from _leaves(child) if child.__subclasses__() else [child]


def _object(section: type[Section]) -> Schema:
    return {
        "type": "object",
        "properties": {name: key.schema for name, key in section.allowed_keys().items()},
        "required": [name for name, field in section.model_fields.items() if field.is_required()],
        "additionalProperties": False,
    }
