"""`save` and `load`. The format is described in docs/training.md."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ulr_array._backends import Array, Backend, backend_of, get_backend
from ulr_array._maths.head import Head
from ulr_array._training.archive import Arrays, read_archive, write_archive
from ulr_array._training.feature_maps import MLP, FeatureMap, LinearMap
from ulr_array._training.model import Model

FORMAT, VERSION = "ulr-array", 1
_MAPS: dict[str, Any] = {"MLP": MLP, "LinearMap": LinearMap}
_SCALING = ("input_shift", "input_scale")


def save(path: str | os.PathLike[str], thing: Model | Head) -> None:
    """Write a model or a head to exactly this path, replacing any file there in one step.

    Of your own `FeatureMap`, only the parameters are stored: give `load` the map again.
    """
    if not isinstance(thing, Model | Head):
        raise TypeError(f"save(path, thing) takes a Model or a Head; got {type(thing).__name__}")
    head = thing if isinstance(thing, Head) else thing.head
    arrays = {"weight": head.weight, "bias": head.bias}
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION, "kind": "head"}
    manifest["has_output_axis"] = head.has_output_axis
    if isinstance(thing, Model):
        feature_map: Any = thing.feature_map
        built_in = type(feature_map) in _MAPS.values()
        manifest |= {
            "kind": "model",
            "map": type(feature_map).__name__,
            "map_settings": dataclasses.asdict(feature_map) if built_in else None,
            "params": len(thing.params),
            "scaling": [name for name in _SCALING if getattr(thing, name) is not None],
            "labels": None if thing.labels is None else np.asarray(thing.labels).tolist(),
        }
        arrays |= {f"param_{index}": x for index, x in enumerate(thing.params)}
        arrays |= {name: getattr(thing, name) for name in manifest["scaling"]}
    stored = {name: backend_of({name: x}).to_numpy(x) for name, x in arrays.items()}
    write_archive(Path(path), {"manifest": np.array(json.dumps(manifest)), **stored})


def load(
    path: str | os.PathLike[str],
    *,
    backend: str | Backend = "numpy",
    feature_map: FeatureMap | None = None,
) -> Any:
    """Read the `Model` or `Head` that `save` wrote, on any backend.

    Args:
        path: The file.
        backend: Where to put its arrays.
        feature_map: Needed if the model was trained with your own map.

    Raises:
        ValueError: The file is damaged, is not ours, or comes from a newer release.
    """
    target = backend if isinstance(backend, Backend) else get_backend(backend)
    arrays = read_archive(Path(path))
    try:
        manifest = json.loads(str(arrays["manifest"]))
        ours = manifest["format"] == FORMAT
    except (KeyError, TypeError, ValueError):
        ours = False
    if not ours:
        raise ValueError(f"{path} was not written by ulr_array.save: it has no manifest")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {manifest.get('version')}, and this release reads "
            f"version {VERSION}; upgrade ulr-array"
        )
    if not target.has_float64 and any(x.dtype == np.float64 for x in arrays.values()):
        raise ValueError(f"{path} holds float64, which would be rounded: {target.float64_remedy}")
    try:
        return _rebuild(manifest, arrays, target, feature_map)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: missing or wrong entry {error}") from error


def _rebuild(manifest: Any, arrays: Arrays, backend: Backend, feature_map: Any) -> Model | Head:
    def placed(name: str) -> Array:
        return backend.asarray(arrays[name])

    head = Head(placed("weight"), placed("bias"), has_output_axis=manifest["has_output_axis"])
    if manifest["kind"] == "head":
        return head
    if feature_map is None:
        if manifest["map_settings"] is None:
            raise ValueError(
                f"this model was trained with a {manifest['map']}, whose code is not stored; "
                "pass one as feature_map="
            )
        feature_map = _MAPS[manifest["map"]](**manifest["map_settings"])
    params = tuple(placed(f"param_{index}") for index in range(manifest["params"]))
    scaling = {name: placed(name) for name in manifest["scaling"]}
    labels = None if manifest["labels"] is None else tuple(manifest["labels"])
    return Model(feature_map, params, head, labels=labels, **scaling)
