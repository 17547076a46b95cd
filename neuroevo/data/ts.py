"""Reads the .ts text format of the UCR and UEA time series archives."""

import codecs
import dataclasses
import math
import re
from pathlib import Path

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.examples import Examples, from_arrays
from neuroevo.data.labels import MISSING, Label, as_label, listing

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Header:
    labelled: bool
    classes: frozenset[Label]  # empty where the header lists none
    channels: int | None
    length: int | None


def read_ts(path: Path) -> Examples:
    numbered = enumerate((line.strip() for line in re.split(r"\r*\n|\r", _text(path))), start=1)
    lines = ((f"{path}, line {number}", line) for number, line in numbered if line and line[0] not in "#%")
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
    header = _header(settings)
    rows: list[np.ndarray] = []
    labels = []
    for place, line in lines:
        fields = line.split(":")
        label = fields.pop() if header.labelled else None
        channels = header.channels or (rows[0].shape[1] if rows else max(len(fields), 1))
        if len(fields) != channels:
            raise UsageError(
                f"{place}: expected {channels} channel{'s' * (channels > 1)}{' and a label' * header.labelled}, "
                f"separated by colons, but found {line.count(':') + 1} field{'s' * (':' in line)}."
            )
        rows.append(_series(fields, header.length, place))
        if label is not None:
            labels.append(_label(label, header.classes, place))
    if not rows:
        raise UsageError(f"{path}: there are no examples after @data.")
    return from_arrays(rows, np.array(labels, object) if header.labelled else None, str(path))


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _header(settings: dict[str, tuple[str, list[str]]]) -> Header:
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

    if flag("@timestamps"):
        raise UsageError(
            f"{settings['@timestamps'][0]}: series with time stamps are not supported. Resample them to even steps."
        )
    classes, targets = flag("@classlabel"), flag("@targetlabel")
    listed = map(as_label, settings["@classlabel"][1][1:]) if classes else ()
    return Header(
        labelled=bool(classes or targets) or (classes is None and targets is None),
        classes=frozenset(label for label in listed if label is not None),
        channels=count("@dimensions") or count("@dimension") or (1 if flag("@univariate") else None),
        length=count("@serieslength") if flag("@equallength") else None,
    )


def _series(fields: list[str], length: int | None, place: str) -> np.ndarray:
    """One example as [T, C]. Places count from 1, as an editor's lines do."""
    series: list[list[float]] = []
    for channel, field in enumerate(fields, start=1):
        values = []
        for step, word in enumerate(field.split(","), start=1):
            try:
                value = float(word)
            except ValueError:
                value = math.nan
            if not abs(value) <= FLOAT32_MAX or "_" in word:
                word = word.strip()
                cause = "a missing value" if word.lower() in MISSING else "not a finite float32 number"
                raise UsageError(
                    f"{place}, channel {channel}, value {step}: {word[:40]!r} is {cause}. "
                    "Fill it in, or drop the example."
                )
            values.append(value)
        if length and len(values) != length:
            raise UsageError(
                f"{place}: channel {channel} has {len(values)} values, but @seriesLength is {length}. "
                "If lengths differ on purpose, write @equalLength false."
            )
        if series and len(values) != len(series[0]):
            raise UsageError(
                f"{place}: channel {channel} has {len(values)} values, but channel 1 has {len(series[0])}."
            )
        series.append(values)
    return np.array(series, np.float32).T


def _label(word: str, classes: frozenset[Label], place: str) -> Label:
    label = as_label(word)
    if label is None:
        raise UsageError(f"{place}: the label after the last colon is missing.")
    if label in classes or (not classes and "," not in word):
        return label
    # Tools that write this format often put the header's list, or the rows, in lower case.
    alike = [known for known in classes if str(known).lower() == str(label).lower()]
    if len(alike) == 1:
        return alike[0]
    if "," in word:
        raise UsageError(f"{place}: the line ends with a series where its label should be.")
    raise UsageError(f"{place}: the label {label!r:.40} is not among those of @classLabel ({listing(classes)}).")
