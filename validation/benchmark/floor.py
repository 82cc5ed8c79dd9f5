"""The least time that the squared loss could take on this machine.

With n = min(m, d), any route through a Cholesky factor needs these operations:

    one triangle of the Gram matrix                m·d·n
    its factor, and two triangular solves          n³/3 + 2n²k
    products with the features, 2mdk each          three if m > d, and otherwise two

It must also read the features and targets, and write the gradient. The floor is the longer of the
operations at the best rate of a large product, and the bytes at the rate of a large copy. It has
no centring, no error estimate, and no cost for a call.
"""

from functools import partial

import torch

from validation.benchmark.timing import SMOKE, Call, Effort, Shape, race


def operations(shape: Shape) -> float:
    (m, d, k), n = shape, min(shape[:2])
    return m * d * n + n**3 / 3 + 2 * n * n * k + (3 if m > d else 2) * 2 * m * d * k


def float32_bytes(shape: Shape) -> int:
    m, d, k = shape
    return 4 * (2 * m * d + m * k)


def race_with_floor(
    shape: Shape, rivals: dict[str, Call], effort: Effort, device: str = "cpu"
) -> dict[str, float]:
    """The machine's rates are measured in the same race, since they drift."""
    side = 32 if effort is SMOKE else 1536 if device == "cpu" else 8192
    square, product = torch.randn(2, side, side, device=device)
    source, copy = torch.ones(2, 16 * side * side, device=device)
    products: dict[str, Call] = {"torch product": partial(torch.mm, square, square, out=product)}
    if device == "cpu":
        products["NumPy product"] = partial(
            square.numpy().dot, square.T.numpy().copy(), product.numpy()
        )
    times = race(rivals | products | {"copy": partial(copy.copy_, source)}, effort)
    computing = operations(shape) / (2 * side**3) * min(times[name] for name in products)
    moving = float32_bytes(shape) / (2 * source.nbytes) * times["copy"]
    return {name: times[name] for name in rivals} | {"Floor": max(computing, moving)}
