"""What every estimator does around its learner: scaling, epochs, early stopping and storage."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    is_regressor,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

import ulr_array as ulr
from ulr_array._backends import Array, Backend, backend_of, on_arrays_device
from ulr_array._checks import check_amount, check_count, check_flag, check_positive
from ulr_array._progress import progress_bar
from ulr_array._training.loop import first_params
from ulr_array._training.scaling import Standardised, standardiser
from ulr_array._training.source import Chunk
from ulr_array.sklearn import _arrays
from ulr_array.sklearn._learners import Job, Learner

FORMAT_VERSION = 3


class Fitting(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Subclasses choose the feature map and the learner, and read the targets.

    All that is learnt is kept in NumPy, in `_fitted`, and moved to wherever later arrays are.
    """

    _fitted: dict[str, Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from scratch. A call that fails leaves the estimator as it was."""
        with self._all_or_nothing():
            self.__dict__.pop("_fitted", None)
            self._learn(X, y, sample_weight, None, partial=False)
        return self

    @on_arrays_device
    def transform(self, X: Any) -> Array:
        """The features beneath the head."""
        model, x = self._model_for(X)
        return model.transform(x)

    @property
    def model_(self) -> ulr.Model:
        """The fitted model in NumPy, which takes unscaled inputs and which `ulr.save` stores."""
        check_is_fitted(self)
        model = self._model(ulr.get_backend("numpy"), np.float64)
        names = getattr(self, "feature_names_in_", None)
        return (
            model
            if names is None
            else dataclasses.replace(model, columns=tuple(map(ulr.Column, names)))
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("_fitted", {}).get("version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"this estimator was pickled in format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade ulr-array"
            )
        super().__setstate__(state)

    @property
    def _n_features_out(self) -> int:
        return len(self._fitted["head"][0])

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(self.__dict__)
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _model(self, backend: Backend, dtype: Any) -> ulr.Model:
        fitted = self._fitted
        params, head, (shift, scale) = (
            [backend.asarray(x, dtype) for x in fitted[name]]
            for name in ("params", "head", "scaling")
        )
        head = self._in_target_units(backend, *head)
        return ulr.Model(
            self._feature_map(fitted["shape"]), params, head, shift, scale, labels=self._labels()
        )

    def _model_for(self, X: Any) -> tuple[ulr.Model, Array]:
        check_is_fitted(self)
        backend, x = _arrays.checked_inputs(self, X, reset=False)
        return self._model(backend, x.dtype), x

    @on_arrays_device
    def _outputs(self, X: Any) -> Array:
        model, x = self._model_for(X)
        # In chunks, so that the features of all the rows are never held.
        rows = [x[i : min(i + 4096, x.shape[0]), :] for i in range(0, x.shape[0], 4096)]
        return backend_of({"X": x}).xp.concat([model.predict(part) for part in rows])

    @on_arrays_device
    def _output_std(self, X: Any) -> Array:
        """Of the standardised targets."""
        (model, x), fitted = self._model_for(X), self._fitted
        backend = backend_of({"X": x})
        if solved := _arrays.placed(backend, fitted.get("solved")):
            stats = ulr.Moments(**solved["moments"])
            std = functools.partial(stats.predictive_std, ridge=solved["ridge"])
        elif "errors" in (state := _arrays.placed(backend, fitted["memory"].get("head", {}))):
            blank = ulr.init_head(*state["weight"].shape, like=x, ridge=self.ridge)
            std = functools.partial(dataclasses.replace(blank, **state).predictive_std)
        else:
            raise ValueError(
                "return_std needs the features' covariance, which SGD never forms and earlier "
                "releases did not keep; fit again, with solver='exact' if there is a solver"
            )
        size = max(4096, 4 * self._n_features_out)  # each chunk factorises the covariance again
        rows = [x[i : min(i + size, x.shape[0]), :] for i in range(0, x.shape[0], size)]
        return backend.xp.concat([std(model.transform(part)) for part in rows])

    @on_arrays_device
    def _learn(self, X: Any, y: Any, weights: Any, classes: Any, partial: bool) -> None:
        self._check_shared_parameters()
        is_new = not self.__sklearn_is_fitted__()
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        backend, x = _arrays.checked_inputs(self, X, reset=is_new)
        y = self._read_targets(_arrays.on_host(y) if _arrays.is_foreign(y) else y, is_new, classes)
        if len(y) != x.shape[0]:
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {x.shape[0]}, {len(y)}"
            )
        x, y, weights = _arrays.distinct_rows(
            backend, x, y, _arrays.checked_weights(weights, len(y))
        )
        y, weights = self._scale_targets(y, weights, is_new), _arrays.placed(backend, weights)
        data = Chunk(x, _arrays.placed(backend, y), weights)
        fitted = self._begin(backend, data, partial) if is_new else self._fitted
        held = _arrays.placed(backend, fitted)
        scaling = (backend.cast(part, x.dtype) for part in held["scaling"])
        loss, classes = self._loss_and_classes()
        job = Job(
            backend,
            Standardised(self._feature_map(fitted["shape"]), *scaling),
            held["params"],
            loss,
            classes,
            self.ridge,
            np.random.default_rng([fitted["seed"], fitted["epochs"]]),
            None if is_new else ulr.Head(*held["head"], has_output_axis=True),
        )
        solver = self._solver_after(fitted["solver"]) if not is_new else fitted["solver"]
        learner = self._learner(
            job, solver, held["memory"] if solver == fitted["solver"] else {}, data
        )
        epochs = None if partial else self._epochs(job, solver, data) if learner.is_iterative else 1
        with backend.full_precision():
            done, kept = self._run_epochs(job, learner, data, epochs)
            if solver == "ulr" and job.loss == "squared" and not partial:
                job.params = kept["params"]
                head = job.solve(job.moments(data))
                kept["head"] = [head.weight, head.bias]
        kept["solved"] = job.solved if is_regressor(self) else None
        self.n_iter_ = fitted["epochs"] + done
        progress = {"epochs": self.n_iter_, "solver": solver, "version": FORMAT_VERSION}
        self._fitted = fitted | _arrays.on_host(kept) | progress

    def _begin(self, backend: Backend, data: Chunk, partial: bool) -> dict[str, Any]:
        xp, source = backend.xp, self.random_state
        draw = (
            source.integers
            if isinstance(source, np.random.Generator)
            else check_random_state(source).randint
        )
        seed, shape = int(draw(2**31 - 1)), self._shape(data)
        shift, scale = standardiser(data.inputs, data.weights)
        scale = scale if self.standardize else xp.ones_like(scale)
        sample = data.take(
            backend, np.linspace(0, data.rows - 1, min(data.rows, 4096)).astype(int)
        ).inputs
        # Training is in float32, which is faster. Predictions have the inputs' dtype.
        sample = backend.cast((backend.cast(sample, shift.dtype) - shift) / scale, xp.float32)
        params = first_params(
            backend, self._feature_map(shape), None, sample, np.random.default_rng(seed)
        )
        first = {"version": FORMAT_VERSION, "seed": seed, "shape": shape, "epochs": 0, "memory": {}}
        solver = self._solver(data, shape, partial)
        first |= _arrays.on_host({"params": params, "scaling": [shift, scale], "solver": solver})
        return first

    def _run_epochs(
        self, job: Job, learner: Learner, data: Chunk, epochs: int | None
    ) -> tuple[int, dict[str, Any]]:
        """How many were run, and what was known after the best."""
        held, losses, kept = None, [], {}
        if self.early_stopping and learner.is_iterative and epochs is not None:
            count, order = (
                math.ceil(self.validation_fraction * data.rows),
                job.rng.permutation(data.rows),
            )
            if count >= data.rows:
                raise ValueError(f"early stopping needs more than n_samples = {data.rows}")
            held, data = (
                data.take(job.backend, np.sort(i)) for i in (order[:count], order[count:])
            )
        with progress_bar(
            bool(self.verbose), (epochs or 1) * data.rows, type(self).__name__
        ) as advance:
            for epoch in range(epochs or 1):
                learner.learn(data, epoch, epochs, advance)
                assert job.head is not None
                losses += [] if held is None else [job.mean_loss(held)]
                since_best = len(losses) - 1 - int(np.argmin(losses)) if losses else 0
                if since_best == 0:
                    head = [job.head.weight, job.head.bias]
                    kept = {"params": job.params, "head": head, "memory": learner.memory()}
                elif since_best >= self.n_iter_no_change:
                    break
        self.validation_losses_ = losses or None
        return epoch + 1, kept

    def _check_shared_parameters(self) -> None:
        for name in ("early_stopping", "standardize"):
            check_flag(name, getattr(self, name))
        check_count("n_iter_no_change", self.n_iter_no_change, 1)
        for name in ("max_iter", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)
        if self.ridge is not None:
            check_amount("ridge", self.ridge)
        if check_positive("validation_fraction", self.validation_fraction) >= 1:
            raise ValueError(f"validation_fraction must be below 1; got {self.validation_fraction}")

    def _solver_after(self, solver: str) -> str:
        """Newton steps cannot go on from where they stopped, so SGD takes over."""
        return "sgd" if solver == "exact" and self._loss_and_classes()[0] != "squared" else solver

    def _batch_size(self, data: Chunk) -> int:
        return int(self.batch_size or np.clip(4 * data.rows**0.5, 128, 512))

    def _epochs(self, job: Job, solver: str, data: Chunk) -> int:
        if self.max_iter is not None:
            return int(self.max_iter)
        if solver == "sgd":
            return int(np.clip(300_000 // data.rows, 1, 50))
        steps: float = np.clip(data.rows / 10, 130, 1500)
        if is_regressor(self) and 1 < data.rows < 4000:
            # Few rows are soon overfitted if they are noisy, and repay many passes if they are not.
            steps = np.clip(5 / max(job.first_noise(data), 1e-3) ** 2, data.rows / 20, 400)
        return math.ceil(steps / math.ceil(data.rows / self._batch_size(data)))
