"""Events keep their meaning when they are binned: clocks that run on, units of time, and hot pixels."""

import h5py
import numpy as np
import pytest
from test_data import Recordings, events, unpack

from neuroevo.data import as_examples, prepare_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIMES = np.sort(np.random.default_rng(0).integers(100_000, size=(20, 12))) * (np.arange(12) > 0)  # microseconds
UNITS = np.random.default_rng(1).integers(6, size=(20, 12))


def recordings(times, units=UNITS):
    return Recordings(
        [events([(t, u, 0, 0) for t, u in zip(*pair, strict=True)]) for pair in zip(times, units, strict=False)],
        (6, 1, 1),
    )


STARTS = {
    "two seconds apart": 2_000_000 * np.arange(20),
    "back to back": 100_000 * np.arange(20),
    "at random": np.random.default_rng(2).integers(3_000_000, size=20),
    "unix time": np.full(20, 1_700_000_000_000_000),
    "some at unix time": 1_700_000_000_000_000 * (np.arange(20) % 2),
    "a second late": np.full(20, 1_000_000),
    "before a stimulus": np.full(20, -30_000),
}


@pytest.mark.parametrize("name", STARTS)
def test_recordings_on_a_running_clock_give_the_spikes_that_they_give_from_zero(name):
    expected = as_examples(recordings(TIMES), "x")
    with pytest.warns(UserWarning, match="first event"):
        found = as_examples(recordings(TIMES + STARTS[name][:, None]), "x")
    np.testing.assert_array_equal(found.x, expected.x)
    later = prepare_inputs(recordings(TIMES[:1] + 5000), found.recipe, 6)
    np.testing.assert_array_equal(later.x, expected.x[:1])


def test_unix_times_that_float32_has_rounded_together_get_a_warning():
    with pytest.warns(UserWarning, match="rounded"):
        as_examples(recordings(np.float32(TIMES + 1.7e15).astype(int)), "x")


def test_a_delay_that_tells_classes_apart_is_kept():
    delayed = TIMES // 2 + np.where(np.arange(20) % 2, 900_000, 100_000)[:, None]
    train = as_examples(recordings(delayed), "x")
    assert unpack(train).any(2).argmax(1).tolist() == [10, 94] * 10
    np.testing.assert_array_equal(prepare_inputs(recordings(delayed[1:2], UNITS[1:]), train.recipe, 6).x, train.x[1:2])


def test_seconds_and_microseconds_give_one_bin_width(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as stored:
        stored["spikes/times"], stored["spikes/units"], stored["labels"] = TIMES / 1e6, UNITS, np.arange(20) % 2
    file, tonic = read_examples(path), as_examples(recordings(TIMES), "x")
    assert file.bin_width == pytest.approx(TIMES.max() / 1e8) == tonic.bin_width
    for source in (recordings(TIMES), read_examples(path, like=tonic)):
        np.testing.assert_array_equal(prepare_inputs(source, file.recipe, 6).x, file.x)


def test_a_hot_pixel_neither_stretches_an_example_nor_moves_the_other_channels():
    hot = recordings([[*range(0, 1_000_000, 200), 305_000, 305_001]], [[0] * 5000 + [1, 1]])
    with pytest.warns(UserWarning, match="4,900 events were merged"):
        spikes = unpack(as_examples(hot, "x"))[0]
    assert (len(spikes), spikes[:, 0].all(), np.flatnonzero(spikes[:, 1]).tolist()) == (100, True, [30, 31])
