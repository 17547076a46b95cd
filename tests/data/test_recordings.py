"""Folders of recordings, windows, and their splits. The channel `mark` tells each row's file and number."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import prepare_splits

from neuroevo.base.errors import UsageError
from neuroevo.data import prepare_inputs, read_examples, splits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def session(number, labels="abcabc", lasting=45):
    """The mark's sign alternates, or it would pass for a clock."""
    label = np.repeat(list(labels), lasting)
    row = np.arange(len(label))
    noise = np.random.default_rng(number).normal(size=len(row)).round(3)
    return pd.DataFrame({"mark": (10_000 * number + row + 1) * (-1) ** row, "noise": noise, "label": label})


def saved(folder, frames):
    for name, frame in frames.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(folder / name, index=False)
    return folder


def rows_of(examples):
    return np.abs(examples.x[..., 0]).astype(int) - 1


def files_of(examples):
    return set(rows_of(examples)[:, 0] // 10_000)


def test_windows_lie_on_a_grid_and_say_where_they_are_from(tmp_path):
    windows = read_examples(saved(tmp_path, {"a.csv": session(0), "b.csv": session(1)}), window=20, stride=15)
    starts = list(range(0, 270 - 19, 15))
    assert windows.where.tolist() == [(name, start) for name in ("a.csv", "b.csv") for start in starts]
    assert rows_of(windows).tolist() == [list(range(s, s + 20)) for s in [*starts, *np.add(starts, 10_000)]]
    assert windows.y.tolist() == 2 * ["abcabc"[(start + 19) // 45] for start in starts]


def test_files_stay_whole_and_a_window_has_one_class(tmp_path):
    windows = read_examples(saved(tmp_path, {f"{i}.csv": session(i) for i in range(5)}), window=20, stride=5)
    sets, labels = prepare_splits(windows, None, None, classes=True)
    assert sorted(number for each in sets.values() for number in files_of(each)) == list(range(5))
    for each in sets.values():
        assert (rows_of(each) % 10_000 // 45 % 3 == each.y[:, None]).all()
    assert (labels, sum(map(len, sets.values()))) == (("a", "b", "c"), 5 * 6 * 6)


@settings(max_examples=12)
@given(st.integers(2, 12), st.integers(1, 15), st.sampled_from(["abc", "abcabc", "aabacab"]), st.booleans())
def test_no_row_of_a_single_recording_is_in_two_splits(window, stride, labels, classes):
    frame = session(0, labels, 200)
    if not classes:
        frame["label"] = frame.label.map({"a": 1.0, "b": 2.5, "c": 4.0})
    sets, _ = prepare_splits(read_examples(frame, window=window, stride=stride), None, None, classes=classes)
    used = [set(rows_of(each).ravel()) for each in sets.values()]
    assert sum(map(len, used)) == len(set.union(*used))
    assert all(len(np.unique(each.y)) == 3 for each in sets.values())
    assert 0.5 < len(sets["train"]) / sum(map(len, sets.values())) < 0.8


def test_a_test_with_other_windows_has_no_row_that_a_policy_learnt_from():
    def pool(**options):
        return splits.collect(read_examples(session(0, "abc", 400), **options), None, None, classes=True)

    before, after = splits.divide(pool(window=30, stride=7)), pool(window=11, stride=2)
    test = splits.divide_after(after, after, before.seen, trains=False).sets["test"]
    learnt = np.concatenate([rows_of(before.sets[name]).ravel() for name in ("train", "validation")])
    assert len(test) > 90 and not np.isin(rows_of(test), learnt).any()


def test_a_target_for_each_file_keeps_the_files_whole(tmp_path):
    frames = {f"{i}.csv": session(i).assign(label=20 + 7 * i) for i in range(6)}
    sets, _ = prepare_splits(read_examples(saved(tmp_path, frames), window=10), None, None, classes=False)
    assert sorted(number for each in sets.values() for number in files_of(each)) == list(range(6))


def test_by_default_a_protocol_is_cut_and_short_trials_are_not(tmp_path):
    with pytest.warns(UserWarning, match="cut into windows of 11 steps"):
        sessions = read_examples(saved(tmp_path / "a", {f"{i}.csv": session(i) for i in range(3)}))
    assert (sessions.x.shape[1], sessions.y.ndim) == (11, 1)
    frames = {f"{'ab'[i % 2]}_{i}.csv": session(i, "a", 10 + i).drop(columns="label") for i in range(20)}
    trials = read_examples(saved(tmp_path / "b", frames), label="file")
    found = {name: (length, y) for (name,), length, y in zip(trials.where, trials.lengths, trials.y, strict=True)}
    assert found == {name: (len(frame), name[0]) for name, frame in frames.items()}
    assert read_examples(tmp_path / "b" / "b_7.csv", like=trials).lengths.tolist() == [17]


def test_subfolders_name_classes_and_equal_names_are_no_equal_files(tmp_path):
    def folder(name, first):
        paths = [f"{label}/{i}.csv" for label in ("run", "sit", "walk") for i in range(3)]
        return saved(tmp_path / name, {p: session(first + i, "a").drop(columns="label") for i, p in enumerate(paths)})

    train = read_examples(folder("train", 0), window=10)
    sets, labels = prepare_splits(train, None, None, classes=True)
    assert labels == ("run", "sit", "walk")
    for each in sets.values():
        assert sorted(number // 3 for number in files_of(each)) == [0, 1, 2]
        assert (rows_of(each)[:, 0] // 30_000 == each.y).all()
    test = read_examples(folder("test", 9), like=train)
    assert len(prepare_splits(train, None, test, classes=True)[0]["test"]) == 9 * 4


@pytest.mark.parametrize("by", ["column", "subfolder"])
def test_the_files_of_a_subject_stay_together(by, tmp_path):
    if by == "column":
        frames = {f"{i}.csv": session(i).assign(subject=f"s{i // 3}") for i in range(12)}
    else:
        frames = {f"s{i // 3}/{i}.csv": session(i) for i in range(12)}
    sets, _ = prepare_splits(read_examples(saved(tmp_path, frames), window=10), None, None, classes=True)
    assert sorted(s for each in sets.values() for s in {number // 3 for number in files_of(each)}) == [0, 1, 2, 3]


def test_a_folder_as_people_save_it_gives_the_same_windows(tmp_path):
    frames = {f"{i}.csv": session(i) for i in range(4)}
    clean = read_examples(saved(tmp_path / "clean", frames), window=10)
    row = np.arange(270)
    extra = {"Time (s)": row / 50, "packet": row % 256, "trial": row // 45}
    frames = {name: frame.assign(**extra) for name, frame in frames.items()}
    messy = saved(tmp_path / "messy", frames)
    frames["1.csv"].iloc[:, ::-1].rename(columns=str.upper).to_csv(messy / "1.csv", index=False)
    frames["2.csv"].assign(battery=3.7, **{"Time (s)": [f"14.03.2024 10:0{i // 60}:{i % 60:02}" for i in row]}).to_csv(
        messy / "2.csv", sep=";", decimal=","
    )
    frames["3.csv"][::-1].to_csv(messy / "3.csv", index=False)
    for name in (".DS_Store", "._0.csv", "README.txt", "about.txt", "setup.jpg"):
        (messy / name).write_bytes(b"\0\1 not a table")
    (messy / "subjects.csv").write_text("who,age\nann,31\nbob,45\n")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        windows = read_examples(messy, window=10)
    assert np.array_equal(windows.x, clean.x) and np.array_equal(windows.y, clean.y)
    assert re.search(r"about.txt.*setup.jpg.*subjects.csv.*battery", " ".join(str(each.message) for each in said))


def test_no_window_spans_a_pause_and_missing_cells_are_bridged():
    frame = session(0, "ab", 50).assign(time=np.arange(100) + 60.0 * (np.arange(100) >= 25))
    frame.loc[3, "noise"] = np.nan
    windows = read_examples(frame, window=10)
    assert windows.where["start"].tolist() == [0, 10, 25, 35, 45, 55, 65, 75, 85]
    assert windows.x[0, 3, 1] == pytest.approx(frame.noise[[2, 4]].mean())


def test_a_window_has_the_time_of_its_first_row_as_the_file_writes_it(tmp_path):
    times = [f"10:00:{second:02}" for second in range(60)]
    backwards = session(0, "ab", 30).assign(time=times)[::-1]
    windows = read_examples(saved(tmp_path, {"a.csv": backwards}), window=20)
    assert windows.where.tolist() == [("a.csv", 59 - row, times[row]) for row in (0, 20, 40)]
    assert repr(windows) == f"Examples(3 from {str(tmp_path)!r}, steps=20, channels=2, spikes=False, labelled=True)"


def test_a_later_recording_needs_no_labels_and_an_array_must_be_windows():
    recipe = read_examples(session(0), window=20, stride=10).recipe
    assert len(prepare_inputs(session(1)[["noise", "mark"]], recipe, 2)) == 26
    with pytest.raises(UsageError, match=r"takes windows, as an array \[examples, 20, 2\]"):
        prepare_inputs(np.zeros((270, 2)), recipe, 2)


def test_a_row_may_be_a_series_of_pandas_and_a_later_fault_gets_no_hint_to_ignore():
    frame = session(0)
    recipe = read_examples(frame).recipe
    assert np.array_equal(prepare_inputs(frame.iloc[7], recipe, 2).x, np.float32([[frame.iloc[7, :2]]]))
    with pytest.raises(UsageError, match=r"'high' in the column 'noise'.*leave it empty\.$"):
        prepare_inputs(frame.assign(noise="high"), recipe, 2)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.drop(columns="noise"), {}, r"1\.csv lacks columns that other files there have: 'noise'"),
        (lambda f: f.assign(noise=f.noise.astype(str).mask(f.index == 5, "err")), {}, r"1\.csv, line 7: 'err'"),
        (None, {"window": 300}, "no recording is that long"),
        (None, {"window": 50}, "no label lasts through a window of 50 steps"),
        (None, {"window": 30}, "too short to split off a whole window"),
        (None, {"window": 0}, "window must be"),
    ],
)
def test_faults_are_named(change, options, message, tmp_path):
    saved(tmp_path, {"0.csv": session(0), "1.csv": (change or pd.DataFrame)(session(1))})
    with pytest.raises(UsageError, match=message):
        prepare_splits(read_examples(tmp_path, **options), None, None, classes=True)


@pytest.mark.parametrize(
    "pattern", ["s{trial}_P0{person}.csv", "{name}-{trial}.csv", "{trial}_{name}.csv", "day{trial}/sub-{person}.csv"]
)
def test_the_files_of_one_person_stay_in_one_split(pattern, tmp_path):
    names = ["anna", "ben", "cleo", "dev", "eli", "fay"]
    frames = {pattern.format(person=i // 3, name=names[i // 3], trial=i % 3): session(i) for i in range(18)}

    def persons(**options):
        sets = prepare_splits(read_examples(saved(tmp_path, frames), window=20, **options), None, None, classes=True)[0]
        return [{file // 3 for file in files_of(examples)} for examples in sets.values()]

    with pytest.warns(UserWarning, match="count as one subject"):
        assert sum(map(len, persons())) == 6
    assert sum(map(len, persons(group="file"))) > 6


def test_a_battery_is_no_input_but_a_signal_that_rises_with_the_class_is(tmp_path):
    def frame(i):
        rows = session(i, "abcd")
        return rows.assign(battery=100 - np.arange(len(rows)) // 20, load=rows.index // 45 + 0.2 * rows["noise"] ** 2)

    with pytest.warns(UserWarning, match="'battery' is no input: it drifts"):
        windows = read_examples(saved(tmp_path, {f"{i}.csv": frame(i) for i in range(4)}), window=20)
    assert [column.name for column in windows.recipe.columns] == ["mark", "noise", "load"]


def test_a_later_recording_at_another_rate_is_refused(tmp_path):
    def at(hertz, i):
        return session(i).assign(time=np.arange(270) / hertz)

    train = read_examples(saved(tmp_path / "train", {f"{i}.csv": at(10, i) for i in range(4)}), window=20)
    assert len(read_examples(saved(tmp_path / "near", {"a.csv": at(11, 5)}), like=train))
    with pytest.raises(UsageError, match=r"0\.02 apart in time in 'a.csv', but 0\.1"):
        read_examples(saved(tmp_path / "fast", {"a.csv": at(50, 5)}), like=train)


def test_another_window_has_its_own_stride():
    first = read_examples(session(0), window=20, stride=5)
    strides = [read_examples(session(1), like=first, window=window).recipe.stride for window in (None, 20, 40)]
    assert strides == [5, 5, 40]
