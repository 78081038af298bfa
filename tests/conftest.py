import os

import pytest
from hypothesis import HealthCheck, settings

import robustune  # noqa: F401  (64-bit mode, before any test module makes an array)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ROBUSTUNE_CACHE"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=["native", "xla"])
def backend(request):
    return request.param
