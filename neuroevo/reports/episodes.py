"""One episode of a policy: its recording, and the raster and video that are made of it."""

import functools
import io
import math
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from neuroevo.base.errors import RunError, UsageError, check_number, require
from neuroevo.engine import evaluators, scoring
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Episode, Task
from neuroevo.reports import plots
from neuroevo.reports.notebook import Picture

VIDEOS = (".gif", ".mp4")
STEPS = 10_000  # of an episode, at the most
MOST_FRAMES, MOST_FPS = 500, 50  # browsers play a faster GIF slowly
MOST_VECTORS = 20_000  # spikes of a layer. More are drawn as pixels, also in a .pdf or .svg


def frame(task: Task, recorded: Episode, step: int) -> np.ndarray:
    """The task's picture of the state before a step, as uint8 `[height, width, 3]`."""
    assert task.render is not None
    pixels = np.asarray(task.render(jax.tree.map(lambda x: x[step], recorded.states)))
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise UsageError(f"render must return uint8[height, width, 3], not {pixels.dtype}{list(pixels.shape)}.")
    return pixels


def check(raster: Path | None, video: Path | None, task: Task) -> None:
    """Refuses what could not be written, before any long work."""
    for flag, path, suffixes in (("--raster", raster, plots.FORMATS), ("--video", video, VIDEOS)):
        if path is None:
            continue
        plots.check_file(flag, path, suffixes)
        if not evaluators.has_episodes(task):
            raise UsageError(f"{flag} needs an episode, and this task records none. Give its ne.Task a `record`.")
    if raster is not None:
        require("matplotlib", "view")
    if video is not None and task.render is None:
        raise UsageError("--video needs a task that can draw its states, and this one has no `render`.")
    if video is not None and video.suffix.lower() == ".mp4":
        require("imageio_ffmpeg", "video")


def raster(policy: Policy, task: Task, key: jax.Array | int = 0) -> Picture:
    """The spikes of one episode or example. It shows in a notebook, and `.save` writes a .png, .svg or .pdf file."""
    episode = scoring.recorded(policy, task, key, "auto", limit=STEPS)
    return Picture(functools.partial(draw_raster, episode, policy.network.dt), plots.FORMATS)


def video(policy: Policy, task: Task, key: jax.Array | int = 0, *, speed: float = 50.0) -> Picture:
    """One episode, at `speed` steps a second. It plays in a notebook, and `.save` writes a .gif or .mp4 file."""
    check_number("speed", speed, low=0.1, high=10**4)
    if isinstance(task, Task) and task.render is None:
        raise UsageError("a video needs a task that can draw its states, and this one has no `render`.")
    episode = scoring.recorded(policy, task, key, "auto", limit=STEPS)
    return Picture(functools.partial(draw_video, task, episode, speed), VIDEOS)


@plots.as_file
def draw_raster(episode: Episode, dt: float) -> plots.Figure:
    """A panel for each layer. Any output that is not zero counts as a spike."""
    figure = plots.page_wide(0.5 + 1.7 * len(episode.spikes))
    panels = figure.subplots(len(episode.spikes), sharex=True, squeeze=False)[:, 0]
    for index, (axes, spikes) in enumerate(zip(panels, episode.spikes, strict=True)):
        (length, size), (ticks, neurons) = spikes.shape, np.nonzero(np.asarray(spikes))
        look = {"ms": np.clip(80 / size, 0.3, 6), "mew": np.clip(300 / length, 0.2, 1), "color": "black"}
        axes.plot(ticks * dt, neurons, "|", rasterized=len(ticks) > MOST_VECTORS, gid=f"layer{index}", **look)
        axes.set(xlim=(-dt / 2, length * dt), ylim=(size - 0.5, -0.5), ylabel="Neuron")
        axes.set_title(f"Layer {index}: {len(ticks) / spikes.size:.3f} spikes per neuron per tick", size=8)
        axes.locator_params(axis="y", integer=True)
    panels[-1].set_xlabel("Time (ms)")
    return figure


def draw_video(task: Task, episode: Episode, speed: float, suffix: str) -> bytes:
    """The content of a video that plays `speed` steps a second. Where there are too many, it shows every nth."""
    if episode.states is None:
        raise UsageError("--video needs the episode's states, and this task's `record` gives none.")
    length = int(episode.length)
    stride = math.ceil(max(length / MOST_FRAMES, speed / MOST_FPS))
    steps = range(0, length, stride)
    if task.simulator is not None:
        episode.states[0].film.choose(steps)
    frames = _of_one_size(frame(task, episode, step) for step in steps)
    return (_gif if suffix.lower() == ".gif" else _mp4)(frames, speed / stride)


def _of_one_size(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    shape = None
    for pixels in frames:
        shape = shape or pixels.shape
        if pixels.shape != shape:
            raise UsageError(f"render must keep one size, but gives {list(shape)} and then {list(pixels.shape)}.")
        yield pixels


def _gif(frames: Iterator[np.ndarray], fps: float) -> bytes:
    first, *rest = (Image.fromarray(pixels).quantize(method=Image.Quantize.FASTOCTREE) for pixels in frames)
    ends = np.round(np.arange(len(rest) + 2) * 100 / fps)  # a GIF counts hundredths of a second
    durations = (10 * np.diff(ends)).tolist() if rest else 1000
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _mp4(frames: Iterator[np.ndarray], fps: float) -> bytes:
    """imageio-ffmpeg only brings the program. Its own writer forks, which is not safe beside JAX's threads."""
    program = require("imageio_ffmpeg", "video").get_ffmpeg_exe()
    with tempfile.TemporaryDirectory() as folder:
        with (Path(folder) / "frames").open("wb") as file:
            for pixels in frames:
                file.write(pixels.tobytes())
        height, width, _ = pixels.shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i frames"
        # The colour format that every player knows needs an even width and height.
        result = f"-vf pad={width + width % 2}:{height + height % 2} -pix_fmt yuv420p video.mp4"
        command = [program, "-nostdin", "-loglevel", "error", *source.split(), *result.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RunError(f"ffmpeg could not make the video: {done.stderr.strip()[-300:]}\nA .gif needs no ffmpeg.")
        return (Path(folder) / "video.mp4").read_bytes()
