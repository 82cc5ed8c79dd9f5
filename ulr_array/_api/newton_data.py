"""The rows of a converged fit, as the Newton steps read them."""

from collections.abc import Iterator

from ulr_array._api.distributed import raise_on_all_workers
from ulr_array._api.stream import Stream
from ulr_array._api.validation import raise_for_batch
from ulr_array._backends import Array, Backend, DType
from ulr_array._core.dtypes import wider, widest
from ulr_array._core.losses import RowLoss
from ulr_array._core.moments import all_reduce_mean
from ulr_array._core.newton.design import Design, build_design
from ulr_array._core.problem import centre_batch
from ulr_array._core.rows import prepare


class Data:
    """A stream whose values have been checked, measured from an origin near its mean.

    The bias is not penalised, so moving the origin changes nothing but the conditioning.
    """

    def __init__(self, backend: Backend, stream: Stream, loss: RowLoss) -> None:
        self._backend, self._stream, self._loss = backend, stream, loss
        xp, spec, alone = backend.xp, stream.spec, backend.among(None)
        dtype, weight = widest(backend), 0.0
        mean = xp.zeros(spec.width, dtype=dtype, device=backend.device)
        with raise_on_all_workers(backend):
            for part in stream:
                raise_for_batch(*part, loss, may_be_empty=True)
                if (own := part.weight_sum()) > 0:
                    own_mean = centre_batch(alone, part.spec, part.batch, spec.dtype).means()[0][
                        0, :
                    ]
                    weight += own
                    mean = mean + (own / weight) * (backend.cast(own_mean, dtype) - mean)
        mean, _, total = all_reduce_mean(backend, mean, backend.asarray(weight, dtype))
        self._total, self._is_empty = stream.require_weight(total), weight == 0
        # Exact for a constant column, which then has no slope and keeps a weight of zero.
        self.origin = backend.cast(mean[None, :], spec.dtype)

    def designs(self, dtype: DType) -> Iterator[tuple[Design, float]]:
        backend, spec = self._backend.among(None), self._stream.spec
        xp, wide = backend.xp, wider(backend, dtype, spec.dtype)
        if self._is_empty:  # a worker with no rows still has to add zeros of the right shape
            sizes = (spec.width + spec.intercept, spec.outputs, 1)
            inputs, targets, weights = (
                xp.zeros((1, n), dtype=dtype, device=backend.device) for n in sizes
            )
            yield Design(inputs, targets, weights, 1), 0.0
            return
        for part in self._stream:
            if (own := part.weight_sum()) > 0:
                rows = prepare(backend, part.spec, part.batch, wide)
                moved = rows.features_from(backend.cast(self.origin, wide))
                batch = part.batch._replace(features=moved)
                design = build_design(backend, part.spec, batch, self._loss, dtype).design
                yield design, own / self._total

    def start(self, dtype: DType) -> Array:
        backend, spec, previous = self._backend, self._stream.spec, self._stream.previous
        xp = backend.xp
        if previous is None:
            shape = (spec.width + spec.intercept, spec.outputs)
            return xp.zeros(shape, dtype=dtype, device=backend.device)
        weight, bias = (backend.cast(x, dtype) for x in previous)
        bias = bias + backend.cast(self.origin, dtype) @ weight
        return xp.concat([weight, bias], axis=0) if spec.intercept else weight
