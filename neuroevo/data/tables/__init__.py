"""Reads tables as spreadsheets save them, with a row for each example or for each step.

`sniffing` and `header` work out how the file is written, and `roles` what each column is for. `rows` then streams the
cells to a collector for each column (`input_columns`, `role_columns`), and `long` or `series` arranges the steps.
"""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, check_fits, padded_shape, stored_origin, warn
from neuroevo.data.matching import interpolate
from neuroevo.data.recipe import Recipe
from neuroevo.data.tables.input_columns import Inputs
from neuroevo.data.tables.leaks import numbers_the_rows, warn_of_leaks
from neuroevo.data.tables.long import Steps, arrange_steps, labels_of_steps
from neuroevo.data.tables.role_columns import Labels, Names, Times
from neuroevo.data.tables.roles import Roles, assign_roles
from neuroevo.data.tables.rows import read_rows
from neuroevo.data.tables.series import as_series
from neuroevo.data.tables.sniffing import Shape, sniff


def read_table(path: Path, like: Recipe) -> Examples:
    """Reads the file once, a batch of rows at a time. If `like` has columns, the result has the same channels."""
    source = str(path)
    shape = sniff(path, like)
    roles = assign_roles(shape, like, path)
    check_fits(shape.rows * len(roles.inputs) * 4, source, f"about {shape.rows:,} rows")
    exact = like.origin is not None
    inputs = [
        Inputs(known.name if known else shape.names[i], shape.marks[i], known, exact, like.missing)
        for i, known in itertools.zip_longest(roles.inputs, like.columns or ())
    ]
    labels, times = Labels(shape.marks[roles.label or 0], like.missing), Times(shape.marks[roles.time or 0])
    names, groups = Names(), Names()
    readers: list[tuple[int | None, Inputs | Labels | Times | Names]] = [*zip(roles.inputs, inputs, strict=True)]
    readers += [(roles.label, labels), (roles.time, times), (roles.example, names), (roles.group, groups)]
    count = 0
    for cells, lines in read_rows(path, shape, ragged=roles.series):
        for i, reader in readers:
            if i is not None:
                reader.add(cells[i], lines, source)
        count += len(lines)
    if count == 0:
        raise UsageError(f"{path}: there are no rows below the header.")

    for column in inputs:
        column.finish()
    y = None if roles.label is None else labels.values()
    group = None if roles.group is None else groups.values(source, shape.names[roles.group])
    recipe = _recipe(shape, roles, like)
    if shape.header or not roles.series:  # in a bare series, even an empty column is a step
        inputs = _usable(inputs, shape, source)
    if roles.series:
        return dataclasses.replace(as_series(inputs, count, source, recipe, like), y=y, groups=group)
    if roles.example is None:
        examples = _assemble(inputs, Steps(np.ones(count, np.int32), None), source, recipe, like)
    else:
        example = names.values(source, shape.names[roles.example])
        steps = arrange_steps(example, group, None if roles.time is None else times.values(source), source)
        examples = _assemble(inputs, steps, source, recipe, like)
        y = None if y is None else labels_of_steps(y, steps)
        group = None if group is None else group[steps.first_rows()]
    examples = dataclasses.replace(examples, y=y, groups=group)
    if like.columns is None:
        warn_of_leaks(examples)
    return examples


def _recipe(shape: Shape, roles: Roles, like: Recipe) -> Recipe:
    def name(column: int | None) -> str | None:
        return None if column is None else shape.names[column]

    return Recipe(
        label=name(roles.label) or like.label,
        example=name(roles.example),
        time=name(roles.time),
        group=name(roles.group),
        ignore=like.ignore,
        decimal=like.decimal,
        missing=like.missing,
        layout="series" if roles.series else "flat" if like.layout == "flat" else None,
    )


def _usable(inputs: list[Inputs], shape: Shape, source: str) -> list[Inputs]:
    """Without free text, and without the columns that have no name and are empty or an index."""
    kept = []
    for column in inputs:
        unnamed = column.name in shape.unnamed or re.fullmatch(r"Unnamed: \d+", column.name)
        if column.known is not None:
            kept.append(column)
        elif column.is_free_text():
            warn(source, f"the column {column.name!r} is left out: its text has too many values to be categories.")
        elif unnamed and column is inputs[0] and shape.header and numbers_the_rows(column.numbers(), shuffled=True):
            warn(source, "the first column is left out: it has no name, and numbers the rows.")
        elif not (unnamed and column.is_empty()):
            kept.append(column)
    if not kept:
        raise UsageError(f"{source}: no column is left to serve as an input.")
    return kept


def _assemble(inputs: list[Inputs], steps: Steps, source: str, recipe: Recipe, like: Recipe) -> Examples:
    recipe = dataclasses.replace(recipe, columns=tuple(column.settle(source) for column in inputs))
    channels = len(recipe.channel_names)
    x = np.zeros(padded_shape(steps.lengths, channels, 4, source), np.float32)
    origin, first, gaps = np.zeros(channels), 0, {}
    for reader, column in zip(inputs, recipe.columns or (), strict=True):
        target = x.reshape(-1, channels)[:, first : first + len(column.channels)]
        if column.categories is None:
            if like.columns is None:
                origin[first] = reader.origin()
            elif like.origin is not None:
                origin[first] = like.origin[first]
            reader.write_numbers(target[:, 0], steps.places, origin[first])
            if reader.missing:
                gaps[column.name] = reader.missing
        else:
            reader.write_categories(target, steps.places, column.categories, source)
        first += len(column.channels)
    if gaps:
        how = "the mean of the training rows" if steps.places is None else "interpolation within their example"
        named = ", ".join(map(repr, list(gaps)[:5])) + (", ..." if len(gaps) > 5 else "")
        warn(source, f"missing cells ({sum(gaps.values()):,}, in {named}) are filled by {how}.")
        if steps.places is not None:
            for series, length in zip(x, steps.lengths, strict=True):
                interpolate(series[:length])
    recipe = dataclasses.replace(recipe, origin=stored_origin(origin))
    return Examples(x, steps.lengths, channels, False, None, source, recipe)
