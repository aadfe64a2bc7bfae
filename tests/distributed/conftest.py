import pytest


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    how = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    how |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **how) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
