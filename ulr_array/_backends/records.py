"""Immutable records of arrays that JAX and torch.func can pass through their transformations.

A record is registered with a framework when one is first made after that framework's import,
so that importing this library imports no framework.
"""

import dataclasses
import sys
from typing import Any

STATIC = {"static": True}  # field metadata: part of the structure, not an array

_registered: set[tuple[str, type]] = set()


class Record:
    """Base of frozen dataclasses whose fields are arrays, other records, or marked `STATIC`."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        Record.__post_init__(self)  # an unpickled record may be the first of its kind

    def __post_init__(self) -> None:
        for framework in ("jax", "torch", "flax"):
            module = sys.modules.get(framework)
            if module is None or (framework == "torch" and module.compiler.is_compiling()):
                continue
            if (framework, type(self)) not in _registered:
                _registered.add((framework, type(self)))
                _register(framework, type(self))


def _register(framework: str, kind: type) -> None:
    fields = dataclasses.fields(kind)
    arrays = [field.name for field in fields if not field.metadata.get("static")]
    static = [field.name for field in fields if field.metadata.get("static")]

    def flatten(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(record, n) for n in arrays], tuple(getattr(record, n) for n in static)

    def unflatten(structure: tuple[Any, ...], children: Any) -> Any:
        # Frameworks rebuild records around placeholders, which no constructor should inspect.
        record: Any = object.__new__(kind)
        record.__dict__.update(zip(arrays + static, [*children, *structure], strict=True))
        return record

    if framework == "jax":
        import jax

        def flatten_with_names(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(record)
            return list(
                zip(map(jax.tree_util.GetAttrKey, arrays), children, strict=True)
            ), structure

        jax.tree_util.register_pytree_with_keys(kind, flatten_with_names, unflatten, flatten)
    elif framework == "flax":
        _register_with_flax(kind, arrays)
    else:
        from torch.utils import _pytree

        _pytree.register_pytree_node(kind, flatten, lambda kids, shape: unflatten(shape, kids))


def _register_with_flax(kind: type, arrays: list[str]) -> None:
    import jax
    from flax import serialization

    def to_dict(record: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(record, name)) for name in arrays}

    def restored(target: Any, name: str, stored: dict[str, Any]) -> Any:
        x = serialization.from_state_dict(target, stored[name], name=name)
        if hasattr(target, "shape") and x.shape != target.shape:
            raise ValueError(
                f"the stored {name} has shape {x.shape}, but this {kind.__name__} has "
                f"{target.shape}; make it with the same sizes and settings"
            )
        # Flax gives NumPy arrays, which could not be mixed with the features.
        return jax.numpy.asarray(x) if isinstance(target, jax.Array) else x

    def from_dict(target: Any, stored: dict[str, Any]) -> Any:
        return dataclasses.replace(
            target, **{name: restored(getattr(target, name), name, stored) for name in arrays}
        )

    serialization.register_serialization_state(kind, to_dict, from_dict, override=True)
