"""The array back end is tested on NumPy, and also on CUDA where there is a GPU."""

import pytest
from support import resident

import fcs
from fcs.engine.device import backend_of


@pytest.fixture(params=["resident", "cuda"])
def backend(request):
    if request.param == "resident":
        return resident.backend()
    try:
        return backend_of("cuda")
    except fcs.FcsValueError as error:
        pytest.skip(str(error))
