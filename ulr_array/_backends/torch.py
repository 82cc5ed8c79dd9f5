"""torch, on any of its devices."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.autograd import forward_ad

from ulr_array._backends.numpy import NUMPY
from ulr_array._backends.standard import Array, Backend, DType
from ulr_array._backends.torch_derivatives import Once, Refused, WithGradient
from ulr_array._backends.torch_host import HostBackend, openblas_is_faster

# Measured on x86 with MKL.
_SMALL_PROBLEM = 5e7
_THIN_COLUMNS, _REGISTER = 32, 16
_LARGE_ARRAY = 1 << 22
_HUGE_PRODUCT = 4e9  # in multiplications; OpenBLAS then spins for a small share of the time
_GRAM_BLOCK = 128
_GRAM_MOST_BLOCKS = 8


def is_transformed(x: Array) -> bool:
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(x))


@contextmanager
def _ieee_products(settings: Any) -> Iterator[None]:
    before = settings.fp32_precision
    settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


class TorchBackend(Backend):
    def asarray(self, x: Any, dtype: DType = None) -> Array:
        if not isinstance(x, torch.Tensor):
            # torch refuses negative strides and warns of read-only memory.
            x = np.asarray(x)
            shareable = x.flags.writeable and min(x.strides, default=0) >= 0
            x = torch.from_numpy(x if shareable else x.copy())
        if dtype is None and x.device == self.device:
            return x
        return x.to(device=self.device, dtype=dtype)

    def to_numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True))

    def synchronize(self, x: Array) -> None:
        if self.on_accelerator:
            torch.accelerator.synchronize(self.device)

    @property
    def has_float64(self) -> bool:
        return bool(self.device.type != "mps")

    @property
    def has_true_float32(self) -> bool:
        # A compiled graph cannot change the product settings, nor read them.
        return not torch.compiler.is_compiling()

    @property
    def on_accelerator(self) -> bool:
        return bool(self.device.type != "cpu")

    def is_readable(self, *arrays: Array) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self.device.type == "meta":
            return False
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        return not any(map(is_transformed, arrays))

    def is_tracked(self, *arrays: Array) -> bool:
        if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
            return True
        recording = torch.is_grad_enabled()
        return any((recording and x.requires_grad) or is_transformed(x) for x in arrays)

    def detach(self, x: Array) -> Array:
        return x.detach()

    def full_precision(self) -> AbstractContextManager[Any]:
        kind = self.device.type
        if kind == "meta":
            return nullcontext()
        if torch.compiler.is_compiling():
            return torch.autocast(kind, enabled=False)  # type: ignore[no-any-return]
        scope = ExitStack()
        if torch.is_autocast_enabled(kind):
            scope.enter_context(torch.autocast(kind, enabled=False))
        products = (torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn).matmul
        if products.fp32_precision not in ("none", "ieee"):
            scope.enter_context(_ieee_products(products))
        return scope

    def refuse_derivative(self, x: Array, *sources: Array) -> Array:
        return Refused.apply(x, sum(source.sum() for source in sources))

    def differentiable_once(self, x: Array) -> Array:
        return Once.apply(x)

    def with_gradient(self, value: Array, x: Array, gradient: Array) -> Array:
        return WithGradient.apply(value, x, gradient)

    def numpy_delegate(self, operations: float, *arrays: Array) -> Backend | None:
        if self.workers is not None or self.on_accelerator or self.is_tracked(*arrays):
            return None
        # A mode that records torch's operations would miss NumPy's.
        watched = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
        if operations > _SMALL_PROBLEM or watched:
            return None
        return _HOST if all(type(x) is torch.Tensor for x in arrays) else None

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.to(dtype)

    def _is_large_on_host(self, x: Array, *others: Array) -> bool:
        if self.on_accelerator or not self.is_readable(x, *others) or x.numel() < _LARGE_ARRAY:
            return False
        is_plain = all(y.dtype == x.dtype in (torch.float32, torch.float64) for y in (x, *others))
        return is_plain and self.numpy_delegate(0, x, *others) is not None

    def _suits_openblas(self, x: Array, columns: float, *others: Array) -> bool:
        is_large = self._is_large_on_host(x, *others)
        return is_large and x.numel() * columns >= _HUGE_PRODUCT and openblas_is_faster()

    def _on_numpy(self, primitive: Callable[..., Array], *arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            return torch.from_numpy(primitive(*map(self.to_numpy, arrays)))

    def subtract(self, x: Array, row: Array) -> Array:
        if not self._is_large_on_host(x, row):
            return x - row
        # NumPy asks for huge pages, which makes the first touch of new memory three times faster.
        return torch.sub(x, row, out=torch.from_numpy(np.empty_like(self.to_numpy(x))))

    def subtract_from(self, owned: Array, x: Array) -> Array:
        return owned - x if self.is_tracked(owned, x) else owned.sub_(x)

    def matmul(self, tall: Array, thin: Array) -> Array:
        k = thin.shape[-1]
        if self._suits_openblas(tall, k, thin):
            return self._on_numpy(NUMPY.matmul, tall, thin)
        if k > _THIN_COLUMNS or self.on_accelerator:
            return tall @ thin
        # MKL is three to seven times slower unless the result's rows fill its registers.
        if 1 < k < _REGISTER and tall.ndim == 2 and tall.stride(-1) == 1:
            padded = torch.nn.functional.pad(thin, (0, _REGISTER - k)).contiguous()
            return (tall @ padded)[..., :k].contiguous()
        return (thin.mT @ tall.mT).mT

    def matmul_over(self, owned: Array, x: Array, y: Array) -> Array:
        if self.is_tracked(owned, x, y) or not owned.is_contiguous():
            return x @ y
        if self._suits_openblas(owned, x.shape[-1], x, y):
            return self._on_numpy(NUMPY.matmul_over, owned, x, y)
        return torch.matmul(x, y, out=owned)

    def cosines(self, x: Array, y: Array, size: float) -> Array:
        return size * (x @ y).cos() if self.is_tracked(x, y) else (x @ y).cos_().mul_(size)

    def column_dots(self, x: Array, y: Array) -> Array:
        if self._is_large_on_host(x, y):  # where the array of products would cost more than the sum
            return self._on_numpy(NUMPY.column_dots, x, y)
        return (x * y).sum(-2, keepdim=True)

    def total(self, x: Array) -> Array:
        return x.sum((-2, -1), keepdim=True)

    def squared_norm(self, x: Array) -> Array:
        if x.ndim == 2 and x.is_contiguous():
            flat = x.view(-1)
            return flat.dot(flat).view(1, 1)
        return self.total(x * x)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1).unsqueeze(-1).clone()

    def gram(self, x: Array) -> Array:
        n = x.shape[-1]
        if self._suits_openblas(x, n / 2):
            return self._on_numpy(NUMPY.gram, x)
        # torch has no symmetric product, so skip the blocks above the diagonal by hand.
        blocks = min(n // (_GRAM_BLOCK * (4 if self.on_accelerator else 1)), _GRAM_MOST_BLOCKS)
        if blocks < 2 or x.ndim > 2 or self.is_tracked(x):
            return x.mT @ x
        product = x.new_zeros(n, n)
        edges = [n * block // blocks // 16 * 16 for block in range(blocks)] + [n]
        for start, stop in itertools.pairwise(edges):
            torch.mm(x[:, start:].T, x[:, start:stop], out=product[start:, start:stop])
        return product

    def add_to_diagonal(self, owned: Array, amount: Array | float) -> Array:
        if self.is_tracked(owned, *([amount] if torch.is_tensor(amount) else [])):
            return super().add_to_diagonal(owned, amount)
        owned.diagonal(0, -2, -1).unsqueeze(-1).add_(amount)
        return owned

    def cholesky(self, owned: Array) -> tuple[Array, Array]:
        # A failed factor can be finite, so only the status tells.
        lower, status = torch.linalg.cholesky_ex(owned)
        return lower, (status == 0)[..., None, None]

    def cholesky_solve(self, lower: Array, rhs: Array) -> Array:
        # Unlike torch.cholesky_solve, these never copy the factor or synchronise.
        half = torch.linalg.solve_triangular(lower, rhs, upper=False)
        return torch.linalg.solve_triangular(lower.mT, half, upper=True)


def _on(device: Any) -> Backend:
    name = "torch" if device.type == "cpu" else f"torch:{device.type}"
    return TorchBackend(name, array_api_compat.torch, device)


_HOST = HostBackend("numpy", np, "cpu", native=_on(torch.device("cpu")))


def for_array(x: Array) -> Backend:
    return _on(x.device)


def for_device(device: str | None) -> Backend:
    device = device or "cpu"
    found = devices()
    if device not in found and f"{device}:0" not in found:
        raise ValueError(f"torch has no device {device!r}; it found {', '.join(found)}")
    return _on(torch.empty(0, device=device).device)


def devices() -> list[str]:
    cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cpu", *cuda, *(["mps"] if torch.backends.mps.is_available() else [])]
