import subprocess
import sys

import array_api_strict
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import ulr_array as ulr
from tests.support.problems import base_problem


def test_import_loads_no_extra():
    extras = (
        "{'torch', 'jax', 'cupy', 'sklearn', 'matplotlib', 'tqdm', 'hypothesis', 'ulr_reference'}"
    )
    use = (
        "import sys, numpy, ulr_array; ulr_array.reduced_objective(numpy.eye(3), numpy.ones(3), 1)"
    )
    subprocess.run(
        [sys.executable, "-c", f"{use}; assert not {extras} & set(sys.modules)"], check=True
    )


def test_the_environment_sets_what_auto_means(monkeypatch):
    monkeypatch.setenv("ULR_BACKEND", "torch")
    assert isinstance(ulr.get_backend().asarray([1.0]), torch.Tensor)
    assert ulr.get_backend("numpy").name == "numpy"
    monkeypatch.setenv("ULR_BACKEND", "abacus")
    with pytest.raises(ValueError, match=r"ULR_BACKEND must be .* got 'abacus'"):
        ulr.get_backend("auto")


@pytest.mark.parametrize("name", ["numpy:cuda", "torch:cuda:99", "jax:tpu:7"])
def test_an_absent_device_is_named(name):
    with pytest.raises(ValueError, match=f"no device '{name.partition(':')[2]}'"):
        ulr.get_backend(name)


def test_asarray_takes_awkward_numpy_arrays(eager):
    x = np.broadcast_to(np.arange(3.0)[::-1], (2, 3))
    np.testing.assert_array_equal(eager.get(eager.backend.asarray(x)), x)


def test_results_stay_on_the_inputs_device():
    device = array_api_strict.Device("device1")
    out = ulr.reduced_objective(
        *(array_api_strict.asarray(x, device=device) for x in base_problem()), 1e-3
    )
    assert {x.device for x in (out.value, out.grad, out.head.bias, out.reliable)} == {device}


def test_thread_counts_are_restored():
    with threadpool_limits(2):
        before = threadpool_info()
        for convert in (np.asarray, torch.asarray):
            ulr.reduced_objective(*map(convert, base_problem()), 1e-3)
        assert threadpool_info() == before
