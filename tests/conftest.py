"""Settings for every test."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import opkiln

# Spinning threads make each small torch op take milliseconds when workers share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# An example may have to wait for a driver build, so none has a deadline.
settings.register_profile(
    "seeded",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each test that would be skipped")


def pytest_collection_finish():
    """By now torch, onnx and every test are loaded: a million objects that no collection need visit again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"--no-skips: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def gles():
    """The OpenGL ES device. Only a machine other than CI's may lack one."""
    try:
        return opkiln.device("gles")
    except opkiln.DeviceError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
