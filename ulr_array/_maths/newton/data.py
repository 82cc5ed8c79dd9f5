"""The rows of a converged fit, as the Newton steps read them."""

from collections.abc import Iterator

from ulr_array._backends import Array, Backend, DType
from ulr_array._maths.dtypes import wider, widest
from ulr_array._maths.losses import RowLoss
from ulr_array._maths.newton.design import Design, arrange, raise_for_batch
from ulr_array._maths.stream import Stream
from ulr_array._maths.together import together


class Data:
    """A stream whose values have been checked, measured from an origin near its mean.

    The bias is not penalised, so moving the origin changes nothing but the conditioning.
    """

    def __init__(self, backend: Backend, stream: Stream, loss: RowLoss) -> None:
        self._backend, self._stream, self._loss = backend, stream, loss
        xp, layout, alone = backend.xp, stream.layout, backend.among(None)
        dtype, weight = widest(backend), 0.0
        summed = xp.zeros((1, layout.width), dtype=dtype, device=backend.device)
        with together(backend):
            for part in stream:
                raise_for_batch(*part, loss, may_be_empty=True)
                if (own := part.weight_sum()) > 0:
                    plain = part.layout._replace(intercept=False)
                    design = arrange(alone, plain, part.batch, loss, layout.dtype).design
                    mean = design.correlate(alone, xp.ones_like(design.inputs[:, :1])).mT
                    weight, summed = weight + own, summed + own * backend.cast(mean, dtype)
        total, summed = backend.each_across(backend.asarray(weight, dtype), summed)
        self._total, self._is_empty = stream.require_weight(total), weight == 0
        self.origin = backend.cast(summed * (layout.intercept / self._total), layout.dtype)

    def designs(self, dtype: DType) -> Iterator[tuple[Design, float]]:
        backend, layout = self._backend.among(None), self._stream.layout
        xp, wide = backend.xp, wider(backend, dtype, layout.dtype)
        if self._is_empty:  # a worker with no rows still has to add zeros of the right shape
            sizes = (layout.width + layout.intercept, layout.outputs, 1)
            inputs, targets, weights = (
                xp.zeros((1, n), dtype=dtype, device=backend.device) for n in sizes
            )
            yield Design(inputs, targets, weights, 1), 0.0
            return
        for part in self._stream:
            if (own := part.weight_sum()) > 0:
                moved = backend.cast(part.batch.features, wide) - backend.cast(self.origin, wide)
                batch = part.batch._replace(features=moved)
                design = arrange(backend, part.layout, batch, self._loss, dtype).design
                yield design, own / self._total

    def start(self, dtype: DType) -> Array:
        backend, layout, previous = self._backend, self._stream.layout, self._stream.previous
        xp = backend.xp
        if previous is None:
            shape = (layout.width + layout.intercept, layout.outputs)
            return xp.zeros(shape, dtype=dtype, device=backend.device)
        weight, bias = (backend.cast(x, dtype) for x in previous)
        bias = bias + backend.cast(self.origin, dtype) @ weight
        return xp.concat([weight, bias], axis=0) if layout.intercept else weight
