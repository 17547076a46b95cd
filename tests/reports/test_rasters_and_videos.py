"""The raster and the video that `neuroevo eval` saves."""

import io
import xml.etree.ElementTree as xml

import numpy as np
import pytest
from PIL import Image, ImageSequence
from run_helpers import neuroevo

import neuroevo as ne
from neuroevo.problems.task import Episode
from neuroevo.reports import episodes


def render(position):
    image = np.zeros((9, 1201, 3), np.uint8)
    image[:, int(position)] = 255
    return image


WALK = ne.Task(lambda net, key: 0.0, inputs=1, outputs=1, render=render, record=lambda net, key: None)


def walk(steps):
    return Episode(steps, (), (), states=np.arange(steps))


def marks(svg, layer):
    (group,) = (element for element in xml.fromstring(svg).iter() if element.get("id") == f"layer{layer}")
    return np.array([[float(use.get(axis)) for axis in "xy"] for use in group.iter() if use.tag.endswith("use")])


def test_a_raster_has_every_spike_of_every_layer():
    first, second = np.zeros((1000, 4)), np.zeros((1000, 300))
    first[[0, 100, 900], [0, 3, 1]] = second[999, 299] = 1
    svg = episodes.draw_raster(Episode(500, (first, second), ()), 1.0, ".svg")
    offsets = marks(svg, 0) - marks(svg, 0)[0]
    np.testing.assert_allclose(offsets / offsets[1] * [100, 3], [[0, 0], [100, 3], [900, 1]], atol=1e-3)
    assert len(marks(svg, 1)) == 1


@pytest.mark.parametrize(("steps", "speed", "stride"), [(1, 50, 1), (12, 30, 1), (12, 200, 4), (1001, 50, 3)])
def test_a_gif_plays_the_steps_at_the_speed_asked(steps, speed, stride):
    gif = Image.open(io.BytesIO(episodes.draw_video(WALK, walk(steps), speed, ".gif")))
    frames = [(np.asarray(x.convert("L"))[0].argmax(), x.info["duration"]) for x in ImageSequence.Iterator(gif)]
    positions, durations = zip(*frames, strict=True)
    assert positions == tuple(range(0, steps, stride))
    assert steps == 1 or sum(durations) == pytest.approx(1000 * steps / speed, rel=0.01)


def test_an_mp4_of_an_odd_size_plays(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    (tmp_path / "a.mp4").write_bytes(episodes.draw_video(WALK, walk(12), 10, ".mp4"))
    about, *frames = ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert (about["size"], about["fps"]) == ((1202, 10), 10)
    assert [np.frombuffer(x, np.uint8).reshape(10, 1202, 3)[4, :, 0].argmax() for x in frames] == [*range(12)]


@pytest.mark.parametrize(
    ("raster", "video", "parts", "message"),
    [
        ("a.jpg", None, {}, ".png or .svg or .pdf"),
        (None, "nowhere/a.gif", {}, "a folder that exists"),
        ("a.png", None, {}, "records none"),
        (None, "a.gif", {"record": print}, "no `render`"),
    ],
)
def test_what_cannot_be_written_is_refused(raster, video, parts, message, tmp_path):
    task = ne.Task(lambda net, key: 0.0, inputs=1, outputs=1, **parts)
    with pytest.raises(ne.UsageError, match=message):
        episodes.check(raster and tmp_path / raster, video and tmp_path / video, task)


@pytest.mark.slow
def test_eval_draws_the_episode_of_its_seed(tmp_path):
    run, raster, video = tmp_path / "run", tmp_path / "a.svg", tmp_path / "a.gif"
    # All candidates tie here, and only a strict firing target moves the centre from its readout of zeros.
    assert neuroevo("run", "dock", "--task.steps", 20, "--generations", 1, "--firing-target", 0.05, "--out", run) == 0
    assert neuroevo("eval", run, "--seed", 3, "--raster", raster, "--video", video) == 0
    task = ne.task("dock", steps=20)
    episode = ne.rollout(ne.load(run).policy, task, 3)
    assert len(marks(raster.read_bytes(), 0)) == episode.spikes[0].sum() > 0
    first = task.render([part[0] for part in episode.states])
    np.testing.assert_allclose(np.asarray(Image.open(video).convert("RGB"), int), first, atol=8)
