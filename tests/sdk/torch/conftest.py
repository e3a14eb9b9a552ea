import functools

import pytest
import torch
from torch._export import utils as export_utils


@pytest.fixture(scope="session", autouse=True)
def operators_are_listed_once():
    """Each export would list the dispatcher's operators again for every namespace, a fifth of a small one's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export_utils, "_materialize_cpp_cia_ops", functools.cache(export_utils._materialize_cpp_cia_ops))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def exports(monkeypatch):
    """An entry for each call of `torch.export.export`."""
    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: calls.append(args) or export(*args, **kwargs))
    return calls
