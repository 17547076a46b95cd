"""Tables in which a row is a series of one channel, as in the UCR archive."""

import dataclasses

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, origin_between, padded_shape, stored_origin, warn
from neuroevo.data.matching import interpolate
from neuroevo.data.recipe import Recipe
from neuroevo.data.tables.input_columns import Inputs


def as_series(inputs: list[Inputs], count: int, source: str, recipe: Recipe, like: Recipe) -> Examples:
    """Each column is a step. Missing cells at the end of a row are padding, and others are interpolated."""
    low, high = min(column.low for column in inputs), max(column.high for column in inputs)
    origin = origin_between(np.array([low]), np.array([high])) if like.origin is None else np.array(like.origin)
    lengths = np.full(count, len(inputs), np.int32)
    x = np.empty(padded_shape(lengths, 1, 4, source), np.float32)
    for step, column in enumerate(inputs):
        column.require_numbers()
        column.write_numbers(x[:, step, 0], None, origin[0])
    gaps = 0
    for row in np.flatnonzero(np.isnan(x).any((1, 2))):
        known = np.flatnonzero(~np.isnan(x[row, :, 0]))
        if not len(known):
            raise UsageError(f"{source}: example {row} (counting from 0) has no values. Drop its row.")
        lengths[row] = known[-1] + 1
        gaps += lengths[row] - len(known)
        interpolate(x[row, : lengths[row]])
        x[row, lengths[row] :] = 0
    if gaps:
        warn(source, f"missing values ({gaps:,}) are interpolated within their series.")
    recipe = dataclasses.replace(recipe, origin=stored_origin(origin))
    return Examples(x[:, : lengths.max()], lengths, 1, False, None, source, recipe)
