"""Reads the .ts text format of the UCR and UEA time series archives."""

import dataclasses
import datetime
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import from_arrays
from neuroevo.data.examples import FLOAT32_MAX, Examples, interpolate, is_narrow, open_text, warn
from neuroevo.data.labels import MISSING, as_label, from_text, listing
from neuroevo.data.recipe import Recipe

COLON = re.compile(r":(?![^()]*\))")  # outside brackets: a time stamp has colons of its own
PAIRS = re.compile(r"\s*(\([^(),]*,[^(),]*\)\s*(,\s*|$))*")

Lines = Iterator[tuple[str, str]]  # the place for messages, and the text


@dataclasses.dataclass(frozen=True)
class Header:
    labelled: bool
    targets: bool
    stamped: bool
    classes: frozenset[str]  # empty where the header lists none
    channels: int | None
    length: int | None


def read_ts(path: Path, like: Recipe) -> Examples:
    rows: list[np.ndarray] = []
    labels, absent, gaps, interval = [], [], 0, None
    with open_text(path) as file:
        numbered = enumerate((line.lstrip("\ufeff").strip() for line in file), start=1)
        lines = ((f"{path}, line {number}", line) for number, line in numbered if line and line[0] not in "#%")
        header = _header(lines, path)
        channels = header.channels
        for place, line in lines:
            fields = COLON.split(line) if header.stamped else line.split(":")
            channels = channels or max(len(fields) - header.labelled, 1)
            if len(fields) != channels + header.labelled:
                raise UsageError(
                    f"{place}: expected {channels} channel{'s' * (channels > 1)}{' and a label' * header.labelled}, "
                    f"separated by colons, but found {len(fields)} field{'s' * (len(fields) > 1)}."
                )
            if header.labelled:
                labels.append(_label(fields.pop(), header.classes, place))
            if header.stamped:
                words, interval = _without_stamps(fields, interval, place)
            else:
                words = [field.split(",") for field in fields]
            series = _series(words, header.length, place)
            gaps += int(np.isnan(series).sum())
            interpolate(series)
            if like.layout == "flat":
                series = _as_one_step(series, rows, place)
            absent += [(len(rows), int(channel)) for channel in np.flatnonzero(np.isnan(series[0]))]
            rows.append(series)
            if not _needs_float64(series, like):
                rows[-1] = series.astype(np.float32)
    if not rows:
        raise UsageError(f"{path}: there are no examples after @data.")
    if gaps:
        warn(str(path), f"{gaps:,} values are missing. They are interpolated within their series.")
    examples = _with_absent_channels(rows, absent, str(path), like)
    if not header.labelled:
        return examples
    return dataclasses.replace(examples, y=from_text(labels), regression=header.targets)


def _as_one_step(series: np.ndarray, earlier: list[np.ndarray], place: str) -> np.ndarray:
    if earlier and series.size != earlier[0].size:
        steps = earlier[0].size // series.shape[1]
        raise UsageError(
            f"{place}: the layout flat needs series of one length, but this has {len(series)}, not {steps}."
        )
    return series.reshape(1, -1)


def _needs_float64(series: np.ndarray, like: Recipe) -> bool:
    """Whether a channel may turn out to need an origin, and rounding now would spoil it."""
    rounded = (series.astype(np.float32) != series).any(0)
    return (
        like.origin is not None
        or like.layout == "flat"
        or bool((rounded & is_narrow(series.min(0), series.max(0))).any())
    )


def _with_absent_channels(rows: list[np.ndarray], absent: list[tuple[int, int]], source: str, like: Recipe) -> Examples:
    """The rows as examples. A channel that an example lacks wholly stays NaN, for the training mean to fill."""
    stand_ins = {}  # real values, which pass the checks and leave the channel's range as it is
    for example, channel in absent:
        if channel not in stand_ins:
            stand_ins[channel] = next((row[0, channel] for row in rows if not np.isnan(row[0, channel])), 0.0)
        rows[example][:, channel] = stand_ins[channel]
    examples = from_arrays(
        rows, None, source, like if like.layout == "flat" else dataclasses.replace(like, layout=None)
    )
    for example, channel in absent:
        examples.x[example, : examples.lengths[example], channel] = np.nan
    return examples


def _header(lines: Lines, path: Path) -> Header:
    """Reads up to @data."""
    settings: dict[str, tuple[str, list[str]]] = {}
    for place, line in lines:
        if not line.startswith("@"):
            raise UsageError(f"{place}: expected a header line or @data, but found {line[:40]!r}.")
        keyword, *words = line.split()
        if keyword.lower() == "@data":
            break
        settings[keyword.lower()] = place, words
    else:
        raise UsageError(f"{path}: there is no @data line. It is not a .ts file, or it was cut short.")

    def flag(keyword: str) -> bool | None:
        if keyword not in settings:
            return None
        place, words = settings[keyword]
        if not words or words[0].lower() not in ("true", "false"):
            raise UsageError(f"{place}: {keyword} must be followed by true or false.")
        return words[0].lower() == "true"

    def count(keyword: str) -> int | None:
        if keyword not in settings:
            return None
        place, words = settings[keyword]
        if not words or not re.fullmatch("[0-9]{1,9}", words[0]):
            raise UsageError(f"{place}: {keyword} must be followed by a whole number.")
        return int(words[0]) or None

    classes, targets = flag("@classlabel"), flag("@targetlabel")
    return Header(
        labelled=bool(classes or targets) or (classes is None and targets is None),
        targets=bool(targets and not classes),
        stamped=bool(flag("@timestamps")),
        classes=frozenset(settings["@classlabel"][1][1:] if classes else ()),
        channels=count("@dimensions") or count("@dimension") or (1 if flag("@univariate") else None),
        length=count("@serieslength") if flag("@equallength") else None,
    )


def _without_stamps(fields: list[str], interval: float | None, place: str) -> tuple[list[list[str]], float | None]:
    """The values of channels written as (time,value),(time,value), and the even interval that all must keep."""
    channels, starts = [], set()
    for channel, field in enumerate(fields, start=1):
        if not PAIRS.fullmatch(field):
            raise UsageError(f"{place}, channel {channel}: with @timeStamps true, write (time,value),(time,value).")
        pairs = re.findall(r"\(([^(),]*),([^(),]*)\)", field)
        times = np.array([_time(stamp.strip(), place) for stamp, _ in pairs])
        starts.update(times[:1].tolist())
        if len(times) > 1:
            interval = interval or float(times[-1] - times[0]) / (len(times) - 1)
            if (uneven := ~(np.abs(np.diff(times) - interval) < 0.11 * interval)).any():  # months pass
                raise UsageError(
                    f"{place}, channel {channel}: the time stamps are uneven at {pairs[uneven.argmax() + 1][0]:.40}. "
                    "Resample all series to one interval."
                )
        channels.append([value for _, value in pairs] or ["?"])
    if len(starts) > 1:
        raise UsageError(f"{place}: the channels start at different times. Resample them to the same time stamps.")
    return channels, interval


def _time(stamp: str, place: str) -> float:
    if isinstance(number := as_label(stamp), int | float):
        return number
    try:
        moment = datetime.datetime.fromisoformat(stamp)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    except ValueError:
        raise UsageError(f"{place}: the time stamp {stamp[:40]!r} is neither a number nor an ISO date.") from None


def _series(channels: list[list[str]], length: int | None, place: str) -> np.ndarray:
    """One example as float64 [T, C], with NaN for missing values, and without steps that only pad its end."""
    values = [_values(words, f"{place}, channel {channel}") for channel, words in enumerate(channels, start=1)]
    # A lone question mark stands for a whole channel.
    present = [(i, own) for i, own in enumerate(values, start=1) if len(own) > 1 or not math.isnan(own[0])]
    for channel, own in present:
        if length and len(own) != length:
            raise UsageError(
                f"{place}: channel {channel} has {len(own)} values, but @seriesLength is {length}. "
                "If lengths differ on purpose, write @equalLength false."
            )
        first, other = present[0]
        if len(own) != len(other):
            raise UsageError(f"{place}: channel {channel} has {len(own)} values, but channel {first} has {len(other)}.")
    series = np.empty((max(map(len, values)), len(values)))
    for channel, own in enumerate(values):
        series[:, channel] = own
    known = np.flatnonzero(~np.isnan(series).all(1))
    if not len(known):
        raise UsageError(f"{place}: every value is missing. Drop the example.")
    return series[: known[-1] + 1]


def _values(words: list[str], place: str) -> list[float]:
    """Places count from 1, as an editor's lines do."""
    values = []
    for step, word in enumerate(words, start=1):
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not abs(value) <= FLOAT32_MAX or "_" in word:
            word = word.strip()
            if not word:
                raise UsageError(f"{place}, value {step}: '' is a missing value. Write it as ?, or fill it in.")
            if word.lower() not in MISSING:
                raise UsageError(f"{place}, value {step}: {word[:40]!r} is not a finite float32 number.")
        values.append(value)
    return values


def _label(word: str, classes: frozenset[str], place: str) -> str:
    word, label = word.strip(), as_label(word)
    if label is None:
        raise UsageError(f"{place}: the label after the last colon is missing.")
    if word in classes or (not classes and "," not in word):
        return word
    # Tools that write this format often put the header's list, or the rows, in lower case.
    alike = [known for known in classes if str(as_label(known)).lower() == str(label).lower()]
    if len(alike) == 1:
        return alike[0]
    if "," in word:
        raise UsageError(f"{place}: the line ends with a series where its label should be.")
    raise UsageError(f"{place}: the label {label!r:.40} is not among those of @classLabel ({listing(classes)}).")
