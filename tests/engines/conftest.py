import os

import pytest

from tests.engines.machine import Machine, lab_program


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "root")


@pytest.fixture
def ctr(monkeypatch):
    """Puts containerd's `ctr` on PATH."""
    monkeypatch.setenv("PATH", str(lab_program("containerd/2", "ctr").parent), prepend=os.pathsep)
