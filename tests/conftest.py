import os

import pytest
from hypothesis import HealthCheck, settings

from robustune import compiler  # which turns on 64-bit mode, before any test module makes an array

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


def pytest_addoption(parser):
    parser.addoption("--retrace", action="store_true", help="check all code that problems share")


@pytest.fixture(autouse=True)
def retraced(request, monkeypatch):
    """Trace again whatever would be shared, and require the same code."""
    if not request.config.getoption("--retrace") or "test_shared_code" in request.node.nodeid:
        return
    bind = compiler.Program.bind

    def checked(program, *args, **options):
        call = bind(program, *args, **options)
        if program._identity is not None and call.kernel not in vars(program).setdefault(
            "seen", []
        ):
            program.seen.append(kept := call.kernel)
            arguments = compiler.Arguments(args, program.batch_axes)
            fresh = compiler.NativeKernel(program.fn, arguments, program.summed)
            assert fresh.assembly == kept.assembly
            assert [x.tobytes() for x in fresh.tables] == [x.tobytes() for x in kept.tables]
        return call

    monkeypatch.setattr(compiler.Program, "bind", checked)
