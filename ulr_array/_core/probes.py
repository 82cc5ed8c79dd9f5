"""The stand-in for random vectors in estimates of norms and traces."""

from ulr_array._backends import Array, Backend, DType


def probe_matrix(backend: Backend, rows: int, columns: int, dtype: DType) -> Array:
    """A matrix that looks random, whose rows have a mean squared norm of 1.

    It needs no generator, so it is the same on every backend and safe in a captured graph.
    """
    xp = backend.xp
    time = xp.arange(7, rows * columns + 7, dtype=dtype, device=backend.device)
    return xp.reshape(xp.sin(time * xp.sqrt(time * 11)), (rows, columns)) * (2 / columns) ** 0.5
