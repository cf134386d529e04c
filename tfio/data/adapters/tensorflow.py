"""A `tf.data.Dataset` over a dataset's passes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from tfio.data.features import Ragged
from tfio.data.pipeline import Pipeline
from tfio.errors import require

tf: Any = require("tensorflow", "to_tf()")


def to_tf(pipeline: Pipeline, signature: Any) -> Any:
    if signature is None:
        signature = _signature_of_first(pipeline)

    def elements() -> Iterator[tuple[Any, ...]]:
        for value in pipeline:
            yield tuple(_flatten(value, signature, "the element"))

    # Flat arrays cross into TensorFlow several times faster than nests of tensors do.
    specs = [spec for leaf in tf.nest.flatten(signature) for spec in _components(leaf)]
    flat = tf.data.Dataset.from_generator(elements, output_signature=tuple(specs))
    options = tf.data.Options()
    # Read ahead by tf.data, batches would count in the state before the loop has seen them.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return flat.map(lambda *arrays: _rebuild(signature, iter(arrays))).with_options(options)


def _signature_of_first(pipeline: Pipeline) -> Any:
    """Looks at the first element of a pass that does not count as an epoch."""
    begun = pipeline._begin(pipeline.epoch, None, 0)
    with closing(begun.steps()) as steps, closing(begun.finisher.finish(steps, lambda _: None)) as finished:
        for step, value in finished:
            if value is not None:
                batched, varying = begun.finisher.shapes(step)
                if isinstance(value, dict) and varying is not None:
                    return {key: _spec(item, key, batched, key in varying) for key, item in value.items()}
                return _spec(value, "the element", batched, varying is None)
    raise ValueError("the dataset is empty, so its types are unknown; pass signature= to to_tf()")


def _spec(value: Any, name: object, batched: bool, varies: bool) -> Any:
    if isinstance(value, dict):
        return {key: _spec(item, key, batched, varies) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_spec(item, name, batched, varies) for item in value)
    depth = 0
    while isinstance(value, Ragged):
        value, depth = value.values, depth + 1
    array = _array(value, name, None)
    dtype = tf.string if array.dtype.hasobject else tf.as_dtype(array.dtype)
    if depth:
        return tf.RaggedTensorSpec([None] * (depth + 1) + list(array.shape[1:]), dtype, depth, tf.int64)
    return tf.TensorSpec(
        [None if varies or (batched and not at) else n for at, n in enumerate(array.shape)], dtype
    )


def _array(value: Any, name: object, dtype: Any) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if value is None or isinstance(value, np.ma.MaskedArray):
        raise ValueError(f"{name!r} has missing values, which a tensor cannot hold; fill them in with map")
    # As objects, since NumPy's own string types lose trailing zero bytes.
    objects = np.array(value, object)
    if all(isinstance(item, bytes | str) for item in objects.flat) and (
        objects.size or dtype in (None, tf.string)
    ):
        return objects
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name!r} has missing values, or a type that tensors lack; convert it with map, or leave it out"
        )
    return array


def _components(spec: Any) -> list[Any]:
    if isinstance(spec, tf.RaggedTensorSpec):
        values = tf.TensorSpec([None, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype)
        return [values, *[tf.TensorSpec([None], tf.int64)] * spec.ragged_rank]
    return [spec]


def _flatten(value: Any, spec: Any, name: object) -> Iterator[Any]:
    """In the order of `tf.nest`."""
    if isinstance(spec, dict):
        if value.keys() != spec.keys():
            raise ValueError(
                f"one element has the fields {sorted(value)} and the signature {sorted(spec)}; "
                "pass features= or columns=, or make them the same with map"
            )
        for key in sorted(spec):
            yield from _flatten(value[key], spec[key], key)
    elif isinstance(spec, tuple):
        for item, part in zip(value, spec, strict=True):
            yield from _flatten(item, part, name)
    else:
        splits = []
        while isinstance(value, Ragged):
            splits.append(value.offsets)
            value = value.values
        yield _array(value, name, spec.dtype)
        yield from splits


def _rebuild(signature: Any, arrays: Iterator[Any]) -> Any:
    def leaf(spec: Any) -> Any:
        values, *splits = (next(arrays) for _ in _components(spec))
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False) if splits else values

    return tf.nest.map_structure(leaf, signature)
