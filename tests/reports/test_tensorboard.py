import dataclasses
import io
import re
import time
import tomllib
from unittest import mock
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from run_helpers import TINY, compiling_once, ended, python
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as Viewer
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import neuroevo as ne
from neuroevo.engine.resolution import resolve
from neuroevo.engine.scoring import Score
from neuroevo.model import parameters
from neuroevo.model.decoding import Decoding
from neuroevo.problems.task import Episode
from neuroevo.reports import episodes, pictures
from neuroevo.reports import tensorboard as board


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


def settings(events):
    return parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams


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
        assert not all(any(re.match(p, f"fitness/{name}") for p in patterns) for name in ("mean", "validation_score"))

    weights = events.Histograms("weights/layer1.recurrent")[-1].histogram_value
    assert sum(weights.bucket) == 36
    assert [event.step for event in events.Histograms("weights/readout.weight")] == [1, 2, 4]
    assert {tag.partition("/")[0] for tag in tags["histograms"]} == {"weights"}  # no time constant evolves

    first = {}  # a viewer reads the metadata of a tag's first value
    for event in LegacyEventFileLoader(str(max(tmp_path.glob("events.*")))).Load():
        first = {value.tag: value.metadata for value in event.summary.value} | first
    assert all(first[tag].summary_description and first[tag].data_class == DATA_CLASS_SCALAR for tag in tags["scalars"])
    assert "return of an episode" in first["fitness/mean"].summary_description

    assert sorted(tags["images"]) == ["images/episode", "images/raster_layer0", "images/raster_layer1"]
    gif, shown = picture(events.Images("images/episode")[-1].encoded_image_string), []
    for frame in range(gif.n_frames):
        gif.seek(frame)
        shown.append(int(np.asarray(gif.convert("L"))[0].argmax()))
    assert shown == sorted(shown) and (shown[0], shown[-1]) == (0, 11) and len(shown) >= 8

    assert b"population = 8" in events.Tensors("config")[0].tensor_proto.string_val[0]
    row = settings(events)
    assert (row["network.hidden"].string_value, row["generations"].number_value, min(row)) == ("8 6", 4, "Task")
    assert sorted(row)[1] == "Test score" and row["Test score"].number_value == run.result["test_score"]
    for name in ("test_stderr", "champion_generation", "footprint", "effective_acs", "activation_sparsity"):
        assert [event.value for event in events.Scalars(f"result/{name}")] == [np.float32(run.result[name])]
    leading = [events.Scalars(tag)[-1].value for tag in sorted(tags["scalars"])[:2]]  # the scores that HParams opens on
    assert leading == [np.float32(run.result[name]) for name in ("test_score", "validation_score")]
    assert [event.value for event in events.Scalars("fitness/test_score")] == [np.float32(run.result["test_score"])]


def test_users_text_is_not_markdown():
    config = "a\n\n```\r\r# b <img src=x> [c](d) *e*"
    html = plugin_util.markdown_to_safe_html(board.verbatim("config", config).tensor.string_val[0])
    assert re.findall(r"<(\w+)", html) == ["pre", "code"] and "[c](d) *e*" in html


def panels(task, metrics=None, params=None, decoding=None):
    experiment = resolve({"task": task, "network": ne.Network(hidden=(4,), recurrence="none"), "backend": "xla"})
    params = {"layer0.input": np.ones((2, 4)), "readout.weight": np.ones((4, task.outputs))} | (params or {})
    score = Score(0)
    score.metrics = metrics or {}
    policy = ne.Policy(experiment.network, params, decoding=decoding or task.decoding)
    return {value.tag: value for value in board.champion(experiment, policy, score)}


@pytest.mark.slow
def test_a_render_that_fails_costs_only_the_animation():
    with pytest.raises(ne.UsageError, match="uint8"):
        episodes.frame(walk(render=lambda state: np.ones((4, 4, 3))), Episode(1, (), (), states=np.zeros(1)), 0)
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
    shown = {value.tag: value for value in board.histograms(policy, parameters.table(network, 2, 1).values())}
    assert sum(shown["weights/layer0.input"].histo.bucket) == sum(shown["time_constants/layer0.tau"].histo.bucket) == 4
    assert "weights/layer0.bias" not in shown


def test_a_run_of_any_length_has_a_few_dozen_histograms():
    due = [validation for validation in range(1, 1001) if board.histograms_are_due(validation)]
    assert due[:18] == [*range(1, 17), 18, 20] and len(due) < 70 and due[-1] > 900


@pytest.mark.parametrize("classes", [2, 50, 5000])
def test_the_confusion_matrix_has_true_classes_as_rows(classes):
    """Everything is taken for the last class, so the last column is dark."""
    metrics = {"label": np.arange(classes, dtype=np.float32), "prediction": np.full(classes, classes - 1.0)}
    labels = ("猫\n", *(f"{i} is the number of a class with a long name" for i in range(1, classes)))
    task = ne.Task(lambda net, key: 0.0, inputs=2, outputs=classes)
    shown = panels(task, metrics, decoding=Decoding(labels=labels, readout="mean"))
    pixels = np.asarray(picture(shown["images/confusion"].image.encoded_image_string))
    rows, columns = np.nonzero((pixels == pictures.BLUE).all(-1))
    assert np.ptp(rows) == 169 and np.ptp(columns) < 170 / min(classes, 170) and columns.min() > 200


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (["WALKING", "WALKING_UPSTAIRS", "WALKING_DOWNSTAIRS", "SITTING"], ["WALKING", "_UP", "_DOW", "SITTING"]),
        ([f"a recording of the word {word} in a quiet room" for word in ("yes", "no")], ["yes", "no"]),
        ([f"{a} hand, moved slowly {b}" for a in ("left", "right") for b in ("up", "down")], ["up", "down"] * 2),
        (["café", "cafè", "Кошка", "猫", "犬", ""], ["café", "cafè", "Кошка", r"\u732b", r"\u72ac", ""]),
    ],
)
def test_class_names_keep_what_tells_them_apart(names, parts):
    shown = pictures.class_names(names, 100)
    assert len(set(shown)) == len(names) and all(part in name for part, name in zip(parts, shown, strict=True))
    assert max(map(pictures._name_font().getlength, shown)) <= 100


@pytest.mark.parametrize(("classes", "count"), [(3, 7), (10, 100), (10, 12345), (35, 400)])
def test_the_confusion_matrix_keeps_its_counts(classes, count):
    truth = np.repeat(np.arange(classes), count)
    with mock.patch.object(pictures, "_write", wraps=pictures._write) as write:
        image = pictures.confusion(truth, truth, range(classes))
    sizes = [call.args[6] for call in write.call_args_list if call.args[3] == str(count)]
    assert len(sizes) == classes and min(sizes) >= 8
    assert (image.size == (300, 215)) == (count <= 100)  # what a card shows without dropping a pixel


def test_the_confusion_table_has_whole_names_as_text():
    labels = ("猫", "<b>|*x*", "WALKING_DOWNSTAIRS")
    metrics = {"label": np.array([0] * 150 + [1, 2]), "prediction": np.array([0] * 150 + [0, 1])}
    task = ne.Task(lambda net, key: 0.0, inputs=2, outputs=3)
    shown = panels(task, metrics, decoding=Decoding(labels=labels, readout="mean"))["confusion"]
    table = ElementTree.fromstring(plugin_util.markdown_to_safe_html(shown.tensor.string_val[0]))
    rows = [[cell.text for cell in row] for row in table.iter("tr")]
    assert rows[0][1:] == [row[0] for row in rows[1:]] == list(labels)
    assert [row[1:] for row in rows[1:]] == [["150", "0", "0"], ["1", "0", "0"], ["0", "1", "0"]]


def test_returns_accuracies_and_r2_share_no_chart():
    x = np.arange(80.0, dtype=np.float32).reshape(40, 1, 2)
    tasks = walk(), ne.classification(train=(x, np.arange(40) % 2)), ne.regression(train=(x, np.sin(x[:, 0, :1])))
    for name in ("validation_score", "champion_validation", "champion_test", "test_score", "test_stderr"):
        assert len({board.describe(name, task).tag for task in tasks}) == 3
    assert len({board.describe("fitness_mean", task).tag for task in tasks[:2]}) == 2


def test_a_raster_puts_each_spike_at_its_tick_and_neuron():
    def inside(spikes):
        return np.asarray(pictures.raster(spikes, spikes * np.nan, np.ones(4), 1.0, "").convert("L"))[16:112, 44:284]

    spikes = np.zeros((10, 4))
    spikes[5, 3] = 1
    rows, columns = np.nonzero(inside(spikes) < 255)
    assert (rows.min(), rows.max(), set(columns)) == (72, 95, {120})
    assert (inside(np.full((1, 4), np.nan)) == 255).all()


def test_a_rasters_caption_counts_all_ticks_and_neurons_and_says_which_are_drawn():
    spikes = np.zeros((1000, 800))
    spikes[500:, :200] = 1
    with mock.patch.object(pictures, "_write", wraps=pictures._write) as write:
        assert pictures.raster(spikes, spikes, None, 0.1, "wide").size == (300, 215)
    texts = {call.args[3] for call in write.call_args_list}
    assert {"wide: firing rate 0.125 over 1,000 ticks", "time (ms), the first 240 ticks", "96 of 800"} <= texts


@pytest.mark.slow
def test_the_panels_of_a_live_a_failed_and_a_resumed_run(tmp_path):
    def panels_now(events):
        events.Reload()
        steps = [[event.step for event in events.Tensors(tag)] for tag in ("fitness/mean", "weights/layer0.input")]
        return *steps, "fitness/champion_test" in events.Tags()["tensors"]

    def look_and_fail(report):
        if report.generation == 6:
            assert panels_now(left_open) == ([1, 2, 3, 4, 5], [1, 4], False)
            assert settings(left_open)["Task"].string_value == "tiny.py"
        return report.generation == 7 and 1 / 0

    left_open = Viewer(str(tmp_path), size_guidance={"tensors": 0})
    with compiling_once():
        with pytest.raises(ZeroDivisionError):
            ne.evolve(TINY, out=tmp_path, quiet=True, callback=look_and_fail)
        assert panels_now(Viewer(str(tmp_path))) == ([1, 2, 3, 4, 5, 6], [1, 4], False)
        ne.resume(tmp_path, quiet=True, generations=10)
    for events in (left_open, fresh := Viewer(str(tmp_path))):
        assert panels_now(events) == ([*range(1, 11)], [1, 4, 8, 10], True)
    assert settings(fresh)["generations"].number_value == 10
    (shown,) = fresh.Tensors("config")
    assert tomllib.loads(shown.tensor_proto.string_val[0].decode()) == tomllib.loads(
        (tmp_path / "config.toml").read_text()
    )


@pytest.mark.slow
def test_a_run_starts_without_tensorboardx():
    check = "import sys, neuroevo.cli.run, neuroevo.cli.eval; sys.exit('tensorboardX' in sys.modules)"
    with python("-c", check) as child:
        assert ended(child) == (0, "")


def test_the_synapses_left_by_pruning_belong_to_the_network():
    assert board.describe("synapses", ne.task(TINY)).tag == "network/synapses"
