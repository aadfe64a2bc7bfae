import pytest


@pytest.fixture(scope="module")
def local_options():
    how = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    return how | {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}


@pytest.fixture(scope="module")
def client(local_options):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local_options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
