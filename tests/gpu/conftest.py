"""These tests run on the GPU, or on a stand-in where there is none."""

import pytest
import torch
from stand_in import stand_in


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """The stand-in's record of what happened, or ``None`` on a real GPU."""
    if torch.cuda.is_available():
        yield None
        return
    with stand_in() as machine:
        yield machine
        monkeypatch.undo()  # undone later, a patch over the stand-in would put the stand-in back


@pytest.fixture
def real(machine):
    if machine:
        pytest.skip("needs a real GPU")


@pytest.fixture
def watched(machine):
    if not machine:
        pytest.skip("only the stand-in keeps a record")
    return machine
