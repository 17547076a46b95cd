"""How inputs were made from raw data. A policy stores it, so that later data is read as its training data was."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Layout = Literal["channels_last", "channels_first", "series", "flat", "frames"]
Start = Literal["zero", "first"]
Decimal = Literal["point", "comma"]


@dataclass(frozen=True)
class Column:
    """A table's column: one channel of numbers, or one channel for each of its categories."""

    name: str
    categories: tuple[str, ...] | None = None

    @property
    def channels(self) -> list[tuple[str, str | None]]:
        """The name, whose case does not count, and the category of each of its channels."""
        return [(self.name.casefold(), category) for category in self.categories or (None,)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `read_examples`, with what the data settled among them, and four things that it learned.

    Attributes:
        recordings: whether a table's rows are the steps of recordings. Without a `window`, each of those is an example.
        columns: a table's inputs, in the order of the channels.
        interval: between the rows of recordings, in the units of their times.
        origin: for each channel, what was subtracted in float64, if float32 could not tell its values apart.
        fill: for each channel, the training mean that stands in for a missing value.
    """

    steps: int = 100
    bin_width: float | None = None  # in seconds
    channels: int | None = None
    start: Start | None = None
    layout: Layout | None = None
    examples_last: bool = False  # whether a .mat file has its examples along the last axis
    label: str | None = None
    example: str | None = None
    time: str | None = None
    group: str | None = None
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    decimal: Decimal | None = None
    missing: tuple[str, ...] | None = None
    recordings: bool = False
    window: int | None = None
    stride: int | None = None
    columns: tuple[Column, ...] | None = None
    interval: float | None = None
    origin: tuple[float, ...] | None = None
    fill: tuple[float, ...] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        """The inverse of `dataclasses.asdict`."""
        fields = _with_tuples(stored)
        if fields.get("columns") is not None:
            fields["columns"] = tuple(Column(**_with_tuples(column)) for column in fields["columns"])
        return cls(**fields)

    @property
    def channel_names(self) -> list[tuple[str, str | None]]:
        """For a table, the column and the category of each channel."""
        return [channel for column in self.columns or () for channel in column.channels]


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
