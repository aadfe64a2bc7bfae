"""`pytest --device cuda` makes that the default of every call of `mice`."""

import pytest

import fcs


def pytest_addoption(parser):
    parser.addoption("--device", help="'cuda', or 'resident' for the array back end on NumPy")


@pytest.fixture(autouse=True)
def _default_device(request, monkeypatch):
    if device := request.config.getoption("--device"):
        from support import resident

        chosen = resident.backend() if device == "resident" else device
        for function in (fcs.mice, fcs.Mids.iterate):
            defaults = getattr(function, "__wrapped__", function).__kwdefaults__
            monkeypatch.setitem(defaults, "device", chosen)
