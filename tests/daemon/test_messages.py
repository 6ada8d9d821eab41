"""The messages as they are on the wire."""

import pytest

from vsysfs.base import protocol as p

#: As other releases' keepers, hooks and plugins send them.
FIXED = [
    ({"op": "hand-over"}, p.Op.HAND_OVER),
    *(({"op": op}, p.Op[op.upper()]) for op in ("status", "restart", "grant", "done")),
    ({"op": "attach", "id": "a", "bundle": "/b", "view": ""}, p.Attach("a", "/b", "")),
    ({"op": "keep", "name": "home"}, p.Keep("home")),
    ({"op": "go", "init": "00"}, p.Go("00")),
    ({"op": "step", "job": 7, "step": 0, "uid": 1, "tasks": 2}, p.Step(7, 0, 1, 2)),
]


@pytest.mark.parametrize(("fields", "message"), FIXED)
def test_a_message_passes_between_releases(fields, message):
    assert p.encode(message).items() >= fields.items()
    for sent in (fields, p.encode(message), {**fields, "later": [7]}):
        decoded = p.decode(sent)
        assert (type(decoded), decoded) == (type(message), message)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"op": ["status"]},
        {"op": "later"},
        {"op": "status", "protocol": p.VERSION + 1},
        {"op": "status", "protocol": "1"},
        {"op": "keep"},
        {"op": "attach", "id": 1, "bundle": "/b"},
    ],
)
def test_a_message_that_is_unknown_too_new_or_garbled_is_none(fields):
    assert p.decode(fields) is None
