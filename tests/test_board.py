import dataclasses
import io
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.engine.scoring import Score
from neuroevo.model import parameters
from neuroevo.model.decoding import Decoding
from neuroevo.problems.task import Episode
from neuroevo.reports import board, histograms, pictures


def render(position):
    image = np.zeros((8, 40, 3), np.uint8)
    image[:, int(position)] = 255
    return image


def walk(steps=30, render=render):
    """Twelve steps to the right, whatever the action."""

    def step(key, position, action):
        return position + 1, jax.random.normal(key, (2,)), action[0], position >= 11, {"effort": action[0] ** 2}

    return ne.control(lambda key: (0, jnp.ones(2)), step, actions=ne.Continuous(1), steps=steps, render=render)


def picture(data):
    return Image.open(io.BytesIO(data))


def test_tensorboard_reads_every_panel_of_a_run(tmp_path):
    network, strategy = ne.Network(hidden=(8, 6), neuron=("cuba", "lif"), ticks=1), ne.strategy("open_es", population=8)
    options = {"generations": 4, "validate_every": 2, "test_episodes": 8, "backend": "xla"}
    run = ne.evolve(walk(), network, strategy, out=tmp_path, quiet=True, **options)
    events = EventAccumulator(str(tmp_path), size_guidance={"histograms": 0}).Reload()
    tags = events.Tags()

    named = {"fitness/mean": "fitness_mean", "fitness/max": "fitness_max", "fitness/std": "fitness_std"}
    named |= {"fitness/validation_score": "validation_score", "network/synaptic_operations": "synaptic_operations"}
    named |= {"strategy/sigma": "sigma", "strategy/learning_rate": "learning_rate"}
    named |= {"throughput/steps_per_second": "steps_per_second"}
    named |= {name: name for name in ("task/effort", "layer0/firing_rate", "layer1/silent", "layer1/saturated")}
    for tag, name in named.items():
        expected = [(line["generation"], np.float32(line[name])) for line in run.history if name in line]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    for chart in (chart for category in layout.category for chart in category.chart):
        patterns = [*chart.multiline.tag, *(tag for s in chart.margin.series for tag in (s.lower, s.value, s.upper))]
        assert sum(bool(re.match(pattern, tag)) for pattern in patterns for tag in tags["scalars"]) >= 2

    weights = events.Histograms("weights/layer1.recurrent")[-1].histogram_value
    assert sum(weights.bucket) == 36

    assert sorted(tags["images"]) == ["images/episode", "images/raster_layer0", "images/raster_layer1"]
    gif, shown = picture(events.Images("images/episode")[-1].encoded_image_string), []
    for frame in range(gif.n_frames):
        gif.seek(frame)
        shown.append(int(np.asarray(gif.convert("L"))[0].argmax()))
    assert shown == sorted(shown) and (shown[0], shown[-1]) == (0, 11) and len(shown) >= 8

    assert b"population = 8" in events.Tensors("config")[0].tensor_proto.string_val[0]
    session = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert (session.hparams["network.hidden"].string_value, session.hparams["generations"].number_value) == ("8 6", 4)
    assert [event.value for event in events.Scalars("fitness/test_score")] == [np.float32(run.result["test_score"])]


def test_users_text_is_not_markdown():
    config = "a\n\n```\r\r# b <img src=x> [c](d) *e*"
    html = plugin_util.markdown_to_safe_html(board.text(config).tensor.string_val[0])
    assert re.findall(r"<(\w+)", html) == ["pre", "code"] and "[c](d) *e*" in html


def panels(task, metrics=None, params=None, decoding=None):
    experiment = resolve({"task": task, "network": ne.Network(hidden=(4,), recurrence="none"), "backend": "xla"})
    params = {"layer0.input": np.ones((2, 4)), "readout.weight": np.ones((4, task.outputs))} | (params or {})
    score = Score(0)
    score.metrics = metrics or {}
    policy = ne.Policy(experiment.network, params, decoding=decoding or task.decoding)
    return {value.tag: value for value in board.champion(experiment, policy, score)}


def test_a_render_that_fails_costs_only_the_animation():
    with pytest.raises(ValueError, match="uint8"):
        pictures.frames(lambda step: np.ones((4, 4, 3)), 5)
    with pytest.warns(UserWarning, match="render.*ZeroDivision"):
        shown = panels(walk(render=lambda state: 1 / 0))
    assert "images/raster_layer0" in shown and "images/episode" not in shown


def test_a_huge_episode_is_cut_short_or_left_out():
    def record(net, key, limit=10**9):
        return Episode(limit, (jnp.zeros((2 * limit, 4)),), (jnp.zeros((2 * limit, 4)),))

    task = ne.Task(lambda net, key: 0.0, inputs=2, outputs=1, record=record)
    assert "images/raster_layer0" in panels(task)
    with pytest.warns(UserWarning, match="1,000,000,000 steps"):
        assert "images/raster_layer0" not in panels(dataclasses.replace(task, record=lambda n, key: record(n, key)))


def test_a_slow_render_draws_few_frames():
    assert len(pictures.frames(lambda step: time.sleep(0.04) or render(0), 10_000)) == 8


def test_histograms_hold_what_is_finite():
    network = ne.Network(hidden=(4,), recurrence="none")
    params = {"layer0.input": [[np.nan, np.inf, 0, 1], [2, 3e38, -3e38, 0]], "layer0.bias": np.nan, "layer0.tau": 1e30}
    policy = ne.Policy(network, params | {"readout.weight": np.ones((4, 1))})
    shown = {value.tag: value for value in histograms.of_policy(policy, parameters.table(network, 2, 1).values())}
    assert sum(shown["weights/layer0.input"].histo.bucket) == sum(shown["time_constants/layer0.tau"].histo.bucket) == 4
    assert "weights/layer0.bias" not in shown


@pytest.mark.parametrize("classes", [2, 30, 5000])
def test_the_confusion_matrix_has_true_classes_as_rows(classes):
    """Everything is taken for the last class, so the last column is dark."""
    metrics = {"label": np.arange(classes, dtype=np.float32), "prediction": np.full(classes, classes - 1.0)}
    decoding = Decoding(labels=("猫\n", *range(1, classes)), readout="mean")
    shown = panels(ne.Task(lambda net, key: 0.0, inputs=2, outputs=classes), metrics, decoding=decoding)
    pixels = np.asarray(picture(shown["images/confusion"].image.encoded_image_string))
    rows, columns = np.nonzero((pixels == pictures.BLUE).all(-1))
    assert np.ptp(rows) > 350 and np.ptp(columns) < 360 / min(classes, 360) and columns.min() > pixels.shape[1] / 2


def test_a_raster_puts_each_spike_at_its_tick_and_neuron():
    def inside(spikes):
        return np.asarray(pictures.raster(spikes, spikes * np.nan, np.ones(4), 1.0, "").convert("L"))[34:226, 84:804]

    spikes = np.zeros((10, 4))
    spikes[5, 3] = 1
    rows, columns = np.nonzero(inside(spikes) < 255)
    assert (rows.min(), rows.max(), columns.min()) == (144, 191, 360) and columns.max() < 366
    assert (inside(np.full((1, 4), np.nan)) == 255).all()


def test_a_raster_of_a_wide_layer_stays_small():
    spikes = np.random.default_rng(0).random((300, 8000), np.float32) < 0.1
    assert len(pictures.encode(pictures.raster(1.0 * spikes, 1.0 * spikes, None, 0.1, "wide"))) < 80_000
