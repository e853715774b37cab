import gc
import os

import pytest

from trainer_core.launch.forking import warm_up


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENVTRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _warm_workers(request):
    if not all("indexed_data" in item.path.parts or item.get_closest_marker("gpu") for item in request.session.items):
        # Launches in this process fork their ranks from one that has imported this, which makes them a second long.
        warm_up(["tests.harness.warm"])


@pytest.fixture(autouse=True)
def _needs_gpu(request):
    if request.node.get_closest_marker("gpu"):
        import torch

        assert torch.cuda.is_available(), "these tests need a GPU, and torch finds none"


@pytest.fixture
def as_in_a_run():
    """For tests that call a task's loss themselves."""
    from trainer_core.model.kernels.attention import own_attention

    with own_attention():
        yield


@pytest.fixture(scope="session")
def _s3_server():
    from tests.harness.proxy import Proxy
    from tests.harness.store import running_store

    with running_store() as (_, variables), Proxy(variables["AWS_ENDPOINT_URL"]) as proxy:
        yield variables, proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def store(_s3_server):
    """An empty bucket `runs`, as s3fs sees it. EnvTrainer reaches it through `store.proxy`."""
    import s3fs

    variables, proxy = _s3_server
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {"AWS_ENDPOINT_URL": proxy.url, "ENVTRAINER_LEASE_SECONDS": "3"}).items():
            patch.setenv(name, value)
        direct = {"endpoint_url": variables["AWS_ENDPOINT_URL"]}
        files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, **direct)
        if left := files.find("runs"):
            files.rm(left)
        files.proxy = proxy
        proxy.reset()
        yield files


def pytest_configure():
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # A URL in a test must never reach a real store, or make a client look for the machine's credentials.
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1"
    )
    os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", GOOGLE_SERVICE_ACCOUNT="/nonexistent")
    if hasattr(os, "SCHED_BATCH"):
        # Ranks outnumber the cores. They use a tenth less time if each message does not interrupt its sender.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the large libraries, and each later search for garbage would go through their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
