"""The pictures that TensorBoard shows, drawn with NumPy and pillow.

A card fits a picture by dropping pixels, which breaks digits and lines. So each has the size of the smallest card.
"""

import functools
import importlib.util
import io
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

WIDTH, HEIGHT, TEXT, SMALL = 300, 215, 11, 8  # pixels
INK, GREY, BLUE, WHITE = (30, 30, 30), (190, 190, 190), (20, 80, 160), (255, 255, 255)
TRACES = ((213, 94, 0), (0, 140, 100), (170, 70, 150))
MOST_TICKS, MOST_NEURONS = 240, 96  # of a raster: a pixel for each
MOST_CELLS, MOST_COUNTED = 170, 40  # along a confusion matrix; and the classes up to which its cells show counts
MOST_FRAMES, RENDER_SECONDS = 80, 0.3


@functools.cache
def _font(size: int = TEXT) -> Any:
    return ImageFont.load_default(size)


def _spaced(text: str) -> str:
    return text.replace(" ", "  ")  # at this size, the font's space is too narrow to see


def _length(text: str) -> float:
    return _font().getlength(_spaced(text))


def _write(
    image: Image.Image, x: float, y: float, text: str, anchor: str, colour: Colour = INK, size: int = TEXT
) -> None:
    ImageDraw.Draw(image).text((round(x), round(y)), _spaced(text), colour, _font(size), anchor)


def _write_upwards(image: Image.Image, x: int, y: int, text: str) -> None:
    """To the right of x, and centred on y."""
    strip = Image.new("RGB", (int(_length(text)) + 2, TEXT + 2), WHITE)
    _write(strip, 1, strip.height / 2, text, "lm")
    image.paste(strip.rotate(90, expand=True), (x, y - strip.width // 2))


def _shades(shares: np.ndarray, colour: Colour | np.ndarray, size: tuple[int, int]) -> Image.Image:
    """White at 0 and `colour` at 1, stretched to `size`."""
    pixels = 255 - shares[..., None] * (255 - np.asarray(colour))
    return Image.fromarray(pixels.round().astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def raster(spikes: Any, voltage: Any, threshold: np.ndarray | None, dt: float, title: str) -> Image.Image:
    """A layer's first outputs `[ticks, N]`, above the voltages of a busy, a typical and a quiet neuron."""
    left, top, width, height, trace_height = 44, 16, MOST_TICKS, MOST_NEURONS, 24
    image, (recorded, size) = Image.new("RGB", (WIDTH, HEIGHT), WHITE), spikes.shape
    draw, neurons = ImageDraw.Draw(image), _evenly(size, MOST_NEURONS)
    rate = np.count_nonzero(np.nan_to_num(spikes)) / spikes.size
    _write(image, left, top - 5, f"{title}: firing rate {rate:.3f} over {recorded:,} ticks", "ls")

    spikes, voltage = (np.nan_to_num(x[:MOST_TICKS, neurons], posinf=0, neginf=0) for x in (spikes, voltage))
    ticks, counts = len(spikes), np.count_nonzero(spikes, axis=0)
    busiest = np.argsort(-counts, kind="stable")[: max(np.count_nonzero(counts), len(TRACES))]
    traced = busiest[np.unique(np.arange(1, 4) * len(busiest) // 4)]  # the quartiles of those that fire
    colours = np.tile(INK, (len(neurons), 1, 1))
    colours[traced, 0] = TRACES[: len(traced)]
    strength = np.abs(spikes.T) / (np.abs(spikes).max() or 1)  # outputs may be graded
    columns = np.arange(ticks) * width // ticks
    marks = np.zeros((len(neurons), width))
    marks[:, columns] = strength
    image.paste(_shades(marks, colours, (width, height)), (left, top))
    draw.rectangle((left - 1, top - 1, left + width, top + height), outline=GREY)
    _write(image, left - 3, top, "0", "rt")
    _write(image, left - 3, top + height, str(size - 1), "rb")
    _write_upwards(image, 0, top + height // 2, f"{len(neurons)} of {size}" if len(neurons) < size else "neuron")

    bottom = top + height + len(TRACES) * trace_height + 2
    _write_upwards(image, 0, (top + height + bottom) // 2, "voltage")
    for row, (neuron, colour) in enumerate(zip(traced, TRACES, strict=False)):
        floor = top + height + (row + 1) * trace_height
        level = None if threshold is None else float(np.nan_to_num(threshold[neurons[neuron]]))
        _trace(draw, left + columns, floor, trace_height - 3, voltage[:, neuron], spikes[:, neuron], level, colour)
        _write(image, left - 3, floor - trace_height / 2, str(neurons[neuron]), "rm", colour)

    stride = next(n for n in (1, 2, 5, 10, 20, 50) if ticks <= 6 * n)
    draw.line((left, bottom, left + width, bottom), INK)
    for tick in range(0, ticks + 1, stride):
        place = left + tick * width // ticks
        draw.line((place, bottom, place, bottom + 2), INK)
        _write(image, place, bottom + 5, f"{tick * dt:.4g}", "mt")
    part = f", the first {ticks} ticks" if ticks < recorded else ""
    _write(image, left + width / 2, HEIGHT - 3, f"time (ms){part}", "ms")
    return image


def _trace(
    draw: ImageDraw.ImageDraw,
    x: np.ndarray,
    floor: int,
    height: int,
    voltage: np.ndarray,
    spikes: np.ndarray,
    threshold: float | None,
    colour: Colour,
) -> None:
    """One neuron's voltage, under a dashed line at its threshold."""
    low = min(float(voltage.min()), 0.0)
    span = (max(float(voltage.max()), threshold or 0.0) - low) or 1.0
    *y, zero, level = floor - (np.append(voltage.astype(float), [0.0, threshold or 0.0]) - low) / span * (height - 3)
    draw.line((x[0], zero, x[0] + MOST_TICKS, zero), GREY)
    if threshold is not None:
        for dash in range(x[0], x[0] + MOST_TICKS, 6):
            draw.line((dash, level, dash + 2, level), GREY)
    points = []
    for tick in range(len(x)):
        if threshold is not None and spikes[tick] != 0:  # the voltage is recorded after the reset
            points.append((x[tick], floor - height))
        points.append((x[tick], y[tick]))
    draw.line([points[0], *points], colour)


@functools.cache
def _name_font() -> Any:
    """pillow's own font has ASCII alone. matplotlib, which the `view` extra brings, has one for most alphabets."""
    package = importlib.util.find_spec("matplotlib")  # importing it would take longer than all pictures do
    files = Path(package.origin).parent.glob("mpl-data/fonts/ttf/DejaVuSans.ttf") if package and package.origin else ()
    return next((ImageFont.truetype(file, TEXT - 1) for file in files), _font())


@functools.cache
def _drawable(character: str) -> str:
    """The character, or its escape if the font lacks it."""
    mask = _name_font().getmask
    is_there = character.isprintable() and bytes(mask(character)) != bytes(mask("\uffff"))
    return character if is_there else ascii(character)[1:-1]


def class_names(labels: Sequence[Any], room: int) -> list[str]:
    """Each cut to `room` pixels. It keeps its start, and each place at which it parts from another name."""
    texts = [str(label) for label in labels]

    def cut(text: str) -> str:
        starts = {0, *(len(os.path.commonprefix([text, other])) for other in texts)}  # noqa: RUF071 (no paths)
        for length in range(min(len(text), room // 3), 0, -1):
            kept = {start + i for start in starts for i in range(length)}
            parts = itertools.groupby(range(len(text)), kept.__contains__)
            shown = "".join("".join(_drawable(text[i]) for i in part) if stays else "…" for stays, part in parts)
            if _name_font().getlength(shown) <= room or length == 1:
                return shown
        return ""

    return [cut(text) for text in texts]


def confusion_counts(truth: np.ndarray, guess: np.ndarray, classes: int) -> np.ndarray:
    """A row for each true class. Very many classes share their cells."""
    cells = min(classes, MOST_CELLS)
    counts = np.zeros((cells, cells), int)
    np.add.at(counts, (truth * cells // classes, guess * cells // classes), 1)
    return counts


def confusion(truth: np.ndarray, guess: np.ndarray, labels: Sequence[Any]) -> Image.Image:
    """Class indices against each other. A shade is the share of its row. It grows where its counts need the room."""
    classes, counts = len(labels), confusion_counts(truth, guess, len(labels))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    digits, is_counted = 0.6 * len(str(counts.max())), classes <= MOST_COUNTED  # a digit is 0.6 of its size wide
    side = max(MOST_CELLS, classes * max(TEXT, math.ceil(SMALL * digits + 2)) if is_counted else 0)
    pitch, left, top = side / classes, (WIDTH - MOST_CELLS - 4) * (1 if side == MOST_CELLS else 2), 16
    image = Image.new("RGB", (left + side + 4, HEIGHT - MOST_CELLS + side), WHITE)
    image.paste(_shades(shares, BLUE, (side, side)), (left, top))
    draw = ImageDraw.Draw(image)
    draw.rectangle((left - 1, top - 1, left + side, top + side), outline=GREY)
    _write(image, left + side, top - 5, f"validation: {np.mean(truth == guess):.1%} of {len(truth):,} right", "rs")
    _write(image, 2, top - 5, "true class", "ls")
    _write(image, left + side / 2, image.height - 3, "predicted", "ms")

    named = range(0, classes, math.ceil(TEXT / pitch))
    rows = columns = class_names([labels[i] for i in named], left - 4 - int(_name_font().getlength(f" ({classes})")))
    if not all(0 < len(name) <= 3 for name in rows):  # too long for a column, which gets the number of its row
        rows, columns = [f"{name} ({i})" for i, name in zip(named, rows, strict=True)], [str(i) for i in named]
    for i, name in zip(named, rows, strict=True):
        draw.text((left - 3, round(top + (i + 0.5) * pitch)), name, INK, _name_font(), "rm")
    stride = math.ceil((max(map(_name_font().getlength, columns)) + 3) / (pitch * named.step))
    for i, name in zip(named[::stride], columns[::stride], strict=True):
        draw.text((round(left + (i + 0.5) * pitch), top + side + 2), name, INK, _name_font(), "ma")
    for row, column in np.argwhere(counts) if is_counted else ():
        x, y, dark = left + (column + 0.5) * pitch, top + (row + 0.5) * pitch, shares[row, column] > 0.55
        size = min(TEXT, int(pitch) - 2, int((pitch - 2) / digits))
        _write(image, x, y, str(counts[row, column]), "mm", WHITE if dark else INK, size)
    return image


def frames(render: Callable[[int], np.ndarray], steps: int) -> list[Image.Image]:
    """Evenly spaced steps of an episode: as many as a slow `render` can draw in a moment."""

    def frame(step: int) -> Image.Image:
        image = Image.fromarray(render(step))
        image.thumbnail((2 * WIDTH, HEIGHT))
        return image.quantize(method=Image.Quantize.FASTOCTREE)

    first = frame(0)  # not timed: it may compile or import
    began, last = time.perf_counter(), frame(steps - 1)
    count = int(np.clip(RENDER_SECONDS / (time.perf_counter() - began + 1e-9), 8, MOST_FRAMES))
    return [first, *map(frame, _evenly(steps, count)[1:-1].tolist()), last]


def encode(first: Image.Image, *rest: Image.Image) -> bytes:
    """A PNG of one picture, or a GIF of several."""
    buffer = io.BytesIO()
    if rest:
        durations = [max(60, 2000 // len(rest))] * len(rest) + [600]
        first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, optimize=False)
    else:
        first.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
