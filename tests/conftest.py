import collections
import os
import zlib

# JAX would otherwise take most of a GPU's memory from torch and CuPy.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")  # compiles twice as fast

import jax
import pytest
from hypothesis import settings

from tests.support.libraries import NAMES, open_library
from ulr_array._backends import torch as torch_backend

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 2)
# The tests compile hundreds of small programs and run each once.
jax.config.update("jax_disable_most_optimizations", True)
settings.register_profile("stress")  # see tests/stress
# JAX compiles for every shape. On two slow cores, all of these would take CI past ten minutes.
_SAMPLED = {"jax": 10, "jax-jit": 4, "strict": 4}


def pytest_terminal_summary(terminalreporter):
    """The totals that the stress tests record."""
    totals = collections.Counter()
    for report in terminalreporter.getreports("passed"):
        totals.update(dict(report.user_properties))
    if settings.get_current_profile_name() == "stress":
        for name, total in sorted(totals.items()):
            terminalreporter.write_line(f"{name}: {total:,}")


@pytest.fixture(params=NAMES)
def library(request, monkeypatch):
    """Each array library and device in turn."""
    every = 1 if os.environ.get("ULR_TEST_ALL") else _SAMPLED.get(request.param, 1)
    if zlib.crc32(request.node.name.encode()) % every:
        pytest.skip(f"{request.param} takes a fixed 1 in {every}; set ULR_TEST_ALL=1 for all")
    if request.param == "torch-native":
        monkeypatch.setattr(torch_backend, "_SMALL_PROBLEM", 0)
    return open_library(request.param)


@pytest.fixture
def eager(library):
    """The libraries whose values can be read."""
    if library.traced:
        pytest.skip("values cannot be read under a tracer")
    return library
