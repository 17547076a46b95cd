"""The pictures that TensorBoard shows, drawn with NumPy and pillow.

Its cards show them at half their size by dropping pixels, so text is large and no mark is thinner than two pixels.
"""

import functools
import io
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

INK, GREY, BLUE = (30, 30, 30), (190, 190, 190), (20, 80, 160)
TRACES = ((213, 94, 0), (0, 140, 100), (170, 70, 150))
MOST_TICKS, MOST_NEURONS = 240, 96  # of a raster
MOST_CELLS, MOST_NAMED = 360, 24  # along a confusion matrix
MOST_FRAMES, FRAME_PIXELS, RENDER_SECONDS = 80, 480, 0.3


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _write(image: Image.Image, x: float, y: float, text: str, anchor: str, size: int = 24, colour: Any = INK) -> None:
    ImageDraw.Draw(image).text((x, y), text, colour, _font(size), anchor)


def _write_upwards(image: Image.Image, x: int, y: int, text: str, size: int = 24, *, centred: bool = True) -> None:
    """Centred on x, and on y or else hanging from it."""
    strip = Image.new("RGB", (int(_font(size).getlength(text)) + 2, size + 2), "white")
    _write(strip, 1, strip.height / 2, text, "lm", size)
    image.paste(strip.rotate(90, expand=True), (x - strip.height // 2, y - centred * strip.width // 2))


def _shades(shares: np.ndarray, colour: Any, size: tuple[int, int]) -> Image.Image:
    """White at 0 and `colour` at 1, stretched to `size`."""
    pixels = 255 - shares[..., None] * (255 - np.asarray(colour))
    return Image.fromarray(pixels.round().astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def raster(spikes: Any, voltage: Any, threshold: np.ndarray | None, dt: float, title: str) -> Image.Image:
    """A layer's first outputs `[ticks, N]`, above the voltages of a busy, a typical and a quiet neuron."""
    left, top, width, height, trace_height = 84, 34, 720, 192, 44
    neurons, size = _evenly(spikes.shape[1], MOST_NEURONS), spikes.shape[1]
    spikes, voltage = (np.nan_to_num(x[:MOST_TICKS, neurons], posinf=0, neginf=0) for x in (spikes, voltage))
    ticks, counts = len(spikes), np.count_nonzero(spikes, axis=0)
    busiest = np.argsort(-counts, kind="stable")[: max(np.count_nonzero(counts), len(TRACES))]
    traced = busiest[np.unique(np.arange(1, 4) * len(busiest) // 4)]  # the quartiles of those that fire
    bottom = top + height + len(traced) * (trace_height + 6)
    image = Image.new("RGB", (left + width + 30, bottom + 60), "white")
    draw = ImageDraw.Draw(image)
    shown = f", {len(neurons)} of {size} neurons" * (len(neurons) < size)
    _write(image, left, top - 10, f"{title}: {counts.mean() / ticks:.3f} spikes a tick{shown}", "ls")

    colours = np.tile(INK, (len(neurons), 1, 1))
    colours[traced, 0] = TRACES[: len(traced)]
    strength = np.abs(spikes.T) / (np.abs(spikes).max() or 1)  # outputs may be graded
    marks = np.array(_shades(strength, colours, (width, height)))
    marks[:, np.arange(width) * ticks % width >= 4 * ticks] = 255  # a spike is thin, however few the ticks
    image.paste(Image.fromarray(marks), (left, top))
    draw.rectangle((left - 2, top - 2, left + width + 1, top + height + 1), outline=GREY, width=2)
    _write(image, left - 6, top, "0", "rt", 22)
    _write(image, left - 6, top + height, str(size - 1), "rb", 22)
    _write_upwards(image, 14, top + height // 2, "neuron")
    _write_upwards(image, 14, (top + height + bottom) // 2, "voltage" if len(traced) > 1 else "v")

    x = left + 2 + np.arange(ticks) * width / ticks
    for row, (neuron, colour) in enumerate(zip(traced, TRACES, strict=False)):
        floor, v = top + height + (row + 1) * (trace_height + 6), voltage[:, neuron].astype(float)
        level = None if threshold is None else float(np.nan_to_num(threshold[neurons[neuron]]))
        low = min(v.min(), 0.0)
        span = (max(v.max(), level or 0.0) - low) or 1.0
        y = floor - (np.append(v, [0.0, level or 0.0]) - low) / span * (trace_height - 6)
        draw.line((left, y[-2], left + width, y[-2]), GREY, 2)
        for dash in range(left, left + width, 14) if level is not None else ():
            draw.line((dash, y[-1], dash + 6, y[-1]), GREY, 2)
        points = []
        for tick in range(ticks):  # the voltage is recorded after the reset, so the spike itself is drawn in
            fired = level is not None and spikes[tick, neuron] != 0
            points += [(x[tick], floor - trace_height)] * int(fired) + [(x[tick], y[tick])]
        draw.line([points[0], *points], colour, 2)
        _write(image, left - 6, floor - trace_height / 2, str(neurons[neuron]), "rm", 22, colour)

    stride = next(n for n in (1, 2, 5, 10, 20, 50) if ticks <= 6 * n)
    draw.line((left, bottom + 3, left + width, bottom + 3), INK, 2)
    for tick in range(0, ticks + 1, stride):
        place = left + tick * width / ticks
        draw.line((place, bottom + 3, place, bottom + 8), INK, 2)
        _write(image, place, bottom + 12, f"{tick * dt:.4g}", "mt", 22)
    _write(image, left + width / 2, bottom + 53, "time (ms)", "ms")
    return image


def confusion(truth: np.ndarray, guess: np.ndarray, labels: Sequence[Any]) -> Image.Image:
    """Class indices against each other. A shade is the share of its row, and very many classes share cells."""
    classes, cells = len(labels), min(len(labels), MOST_CELLS)
    counts = np.zeros((cells, cells), int)
    np.add.at(counts, (truth * cells // classes, guess * cells // classes), 1)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    cell = MOST_CELLS // cells
    side, size = cell * cells, min(24, max(cell - 3, 14))
    # pillow's own font has little beyond ASCII.
    texts = {i: str(labels[i]) for i in (range(classes) if classes <= MOST_NAMED else _evenly(classes, 10))}
    names = {i: text[:14] if text.isascii() and text.isprintable() else f"#{i}" for i, text in texts.items()}
    longest = int(max(_font(size).getlength(name) for name in names.values()))
    upright = longest < side / len(names) - 4
    left, top, below = longest + 42, 34, (size if upright else longest) + 40
    image = Image.new("RGB", (left + MOST_CELLS + 30, top + side + below), "white")
    image.paste(_shades(shares, BLUE, (side, side)), (left, top))
    ImageDraw.Draw(image).rectangle((left - 2, top - 2, left + side + 1, top + side + 1), outline=GREY, width=2)
    _write(image, left, top - 10, f"validation: {np.mean(truth == guess):.1%} of {len(truth):,} right", "ls")
    for i, name in names.items():
        middle = int((i + 0.5) * side / classes)
        _write(image, left - 6, top + middle, name, "rm", size)
        if upright:
            _write(image, left + middle, top + side + 4, name, "ma", size)
        else:
            _write_upwards(image, left + middle, top + side + 5, name, size, centred=False)
    size = min(size, int((cell - 3) / (0.6 * len(str(counts.max())))))  # a digit is 0.6 of its size wide
    if size >= 12:
        for row, column in np.argwhere(counts):
            x, y, colour = left + (column + 0.5) * cell, top + (row + 0.5) * cell, shares[row, column] > 0.55
            _write(image, x, y, str(counts[row, column]), "mm", size, "white" if colour else INK)
    _write_upwards(image, 14, top + side // 2, "true")
    _write(image, left + side / 2, image.height - 8, "predicted", "ms")
    return image


def frames(render: Callable[[int], Any], steps: int) -> list[Image.Image]:
    """Evenly spaced steps of an episode: as many as a slow `render` can draw in a moment."""

    def frame(step: int) -> Image.Image:
        pixels = np.asarray(render(step))
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise ValueError(f"it must return uint8[height, width, 3], not {pixels.dtype}{list(pixels.shape)}")
        image = Image.fromarray(pixels)
        image.thumbnail((FRAME_PIXELS, FRAME_PIXELS))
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
