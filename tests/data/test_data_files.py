"""The file formats: clean, as people really have them, and damaged."""

import io
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import prepare_splits

from neuroevo.base.errors import UsageError
from neuroevo.data import events, read_examples

TS = """\
# Two gaits, café floor
@problemName Gaits
@timeStamps false
@univariate false
@dimensions 2
@equalLength false
@classLabel true walk run
@data
1.5,2.25,-3:7,7,7:walk
4,0.5:7,7:run
1000:7:walk
"""
X = [[[1.5, 7], [2.25, 7], [-3, 7]], [[4, 7], [0.5, 7], [0, 0]], [[1000, 7], [0, 0], [0, 0]]]
LENGTHS, LABELS = [3, 2, 1], ["walk", "run", "walk"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write_and_read(name, data, **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_examples(folder / name, **options)

    return write_and_read


def contents(examples):
    return examples.x.tolist(), examples.lengths.tolist(), examples.y.tolist()


def spikes(examples):
    return np.argwhere(np.unpackbits(examples.x, axis=-1, bitorder="little")).tolist()


def npz(save=np.savez, **arrays):
    save(data := io.BytesIO(), **arrays)
    return data.getvalue()


def h5(times, units, labels):
    with h5py.File(data := io.BytesIO(), "w") as file:
        for name, rows, dtype in (("times", times, np.float16), ("units", units, np.uint16)):
            ragged = file.create_dataset(f"spikes/{name}", (len(rows),), h5py.vlen_dtype(dtype))
            for i, row in enumerate(rows):
                ragged[i] = np.array(row, dtype)
        if labels is not None:
            file["labels"] = labels
    return data.getvalue()


@st.composite
def damaged(draw, data):
    """`data` cut short, or with up to three bytes changed."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))  # even cover: Hypothesis favours the first bytes
    if rng.random() < 0.2:
        return data[: rng.integers(len(data))]
    result = np.frombuffer(data, np.uint8).copy()
    result[rng.integers(len(data), size=rng.integers(1, 4))] ^= np.uint8(rng.choice([1, 16, 64, 255]))
    return result.tobytes()


TS_FORMS = {
    "clean": TS,
    "crlf and bom": "\ufeff" + TS.replace("\n", "\r\n"),
    "cr": TS.replace("\n", "\r"),
    "utf-16": TS.encode("utf-16"),
    "latin-1": TS.encode("latin-1"),
    "blank lines": "\n" + TS.replace("\n", "\n \t\n"),
    "no last newline": TS.rstrip(),
    "upper case header": TS[: TS.index("1.5")].upper().replace("WALK RUN", "run walk") + TS[TS.index("1.5") :],
    "upper case label": TS.replace(":run", ":RUN"),
    "spaces": TS.replace(",", " , ").replace(":", "\t: ").replace("\n", " \n  "),
    "comments": TS.replace("4,0.5", "% a\n# b\n4,0.5"),
    "exponents": TS.replace("1000", "1.0E+3").replace("0.5", "+.5"),
    "bare header": TS[TS.index("@data") :],
}


@pytest.mark.parametrize("form", TS_FORMS)
def test_ts_files_as_people_have_them(read, form):
    assert contents(read("gaits.TS", TS_FORMS[form])) == (X, LENGTHS, LABELS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4,0.5:7,7", "?,?:NaN,?", "line 10: every value is missing"),
        ("2.25", "", "line 9, channel 1, value 2: '' is a missing value"),
        ("1000", "1e99", "line 11, .* not a finite"),
        ("1000", "1_0", "line 11, .* not a finite"),
        ("4,0.5", "4,0,5", "line 10: channel 2 has 2 values, but channel 1 has 3"),
        ("7,7:run", "run", "line 10: expected 2 channels and a label"),
        (":run", ":jog", "line 10: the label 'jog' is not among"),
        (":run", ":", "line 10: the label .* is missing"),
        (":run", ":7,7", "line 10: the line ends with a series"),
        ("@equalLength false", "@equalLength true\n@seriesLength 3", "line 11: .* @seriesLength is 3"),
        ("@timeStamps false", "@timeStamps true", "line 9, channel 1: with @timeStamps"),
        ("@dimensions 2", "@dimensions two", "line 5: .* whole number"),
        ("@data\n", "", "line 8: expected a header line or @data"),
        (TS[TS.index("1.5") :], "", "no examples"),
        (TS, "", "no @data line"),
    ],
    ids=lambda value: value[:20],
)
def test_ts_errors_give_the_file_the_line_and_the_cause(read, old, new, message):
    with pytest.raises(UsageError, match=f"gaits.ts.*{message}"):
        read("gaits.ts", TS.replace(old, new))


def test_ts_files_with_targets_or_without_labels(read):
    assert contents(read("a.ts", "@targetLabel true\n@data\n1,2:0.25\n")) == ([[[1], [2]]], [2], [0.25])
    unlabelled = read("a.ts", "@classLabel false\n@data\n1,2:3,4\n")
    assert (unlabelled.x.tolist(), unlabelled.y) == ([[[1, 3], [2, 4]]], None)


@pytest.mark.filterwarnings("ignore:.*values are missing")
def test_ts_files_with_gaps_padding_and_even_stamps(read):
    dated = (
        "(2024-01-01 10:00:00,1),(2024-01-01 10:00:30,?),(2024-01-01 10:01:00,3):"
        "(2024-01-01T10:00,5),(2024-01-01T10:00:30,5),(2024-01-01T10:01,7):a\n"
    )
    for text in (
        "@data\n1,?,3,NaN:?,5,7,NaN:a\n4,NaN,NaN,NaN:2,NaN,NaN,NaN:b\n",
        "@timeStamps true\n@data\n(0,1),(2,?),(4,3):(0,5),(2,5),(4,7):a\n(8,4):(8,2):b\n",
        f"@timeStamps true\n@data\n{dated}(8,4):(8,2):b\n",
    ):
        examples = read("a.ts", text)
        assert examples.x.tolist() == [[[1, 5], [2, 5], [3, 7]], [[4, 2], [0, 0], [0, 0]]]
        assert examples.lengths.tolist() == [3, 1]
    with pytest.raises(UsageError, match="line 3, channel 1: the time stamps are uneven"):
        read("a.ts", "@timeStamps true\n@data\n(0,1),(1,2),(5,3):a\n")
    lacking = read("a.ts", "@data\n1,2:4,8:a\n3,4:?:b\n")
    train = prepare_splits(lacking, 0, lacking, classes=True)[0]["train"]
    assert sorted(train.x[..., 1].tolist()) == [[4, 8], [6, 6]]


def test_japanese_vowels_match_their_description(published):
    train, test = (read_examples(published(f"JapaneseVowels_{name}.ts")) for name in ("TRAIN", "TEST"))
    assert (len(train), len(test), train.channels, train.lengths.min(), test.lengths.max()) == (270, 370, 12, 7, 29)
    assert train.y.tolist() == np.repeat(range(1, 10), 30).tolist()
    np.testing.assert_array_equal(train.x[0, :2, :2], np.float32([[1.860936, -0.207383], [1.891651, -0.193249]]))


def test_a_ts_file_cut_anywhere_gives_whole_examples_or_an_error(read):
    found = set()
    for size in range(len(TS)):
        try:
            examples = read("cut.ts", TS[:size])
        except UsageError:
            continue
        found.add(n := len(examples))
        assert contents(examples) == (X[:n], LENGTHS[:n], LABELS[:n])
    assert found == {1, 2, 3}


@settings(max_examples=200)
@given(damaged(TS.encode()))
def test_an_altered_ts_file_gives_finite_data_or_an_error(read, data):
    # Text has no checksum, so an altered digit is simply another number.
    try:
        examples = read("altered.ts", data)
    except UsageError as error:
        assert "altered.ts" in str(error)
    else:
        assert np.isfinite(examples.x).all() and examples.lengths.min() >= 1 and examples.x.size <= 30


def test_npz_files_as_people_have_them(read):
    padded_with_nan = np.where(np.array(X) == 0, np.nan, X)
    for data in (
        npz(x=X, y=LABELS, lengths=LENGTHS, notes=np.array([{}])),
        npz(np.savez_compressed, X=np.asfortranarray(X, ">f8"), y=LABELS, lengths=np.float32(LENGTHS)),
        npz(x=padded_with_nan, y=LABELS, lengths=LENGTHS),
    ):
        assert contents(read("a.npz", data)) == (X, LENGTHS, LABELS)
    assert spikes(read("a.npz", npz(x=np.eye(2, dtype=bool)[None]))) == [[0, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"gait": X, "y": LABELS}, "needs arrays named x and y, but has gait, y"),
        ({"x": X, "gait": LABELS}, "but has x, gait"),
        ({"x": X, "y": LABELS, "lengths": [3, 4, 1]}, r"lengths\[1\] must be a whole number from 1 to 3"),
        ({"x": X, "y": LABELS, "lengths": [3, 0, 1]}, r"lengths\[1\]"),
        ({"x": X, "y": LABELS, "lengths": [3, 1]}, "lengths has shape"),
    ],
)
def test_npz_errors(read, arrays, message):
    with pytest.raises(UsageError, match=f"a.npz: .*{message}"):
        read("a.npz", npz(**arrays))


def test_nothing_is_unpickled(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with pytest.raises(UsageError, match="the array y holds pickled"):
        read("a.npz", npz(x=X, y=np.array([Trap()] * 3)))
    assert not (tmp_path / "unpickled").exists()


def test_an_npz_header_cannot_ask_for_memory(read):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6,) * 2})
    with pytest.raises(UsageError, match="damaged"):
        read("a.npz", data.getvalue())


@settings(max_examples=300)
@given(
    st.sampled_from([np.savez, np.savez_compressed]).flatmap(lambda f: damaged(npz(f, x=X, y=LABELS, lengths=LENGTHS)))
)
def test_an_altered_npz_file_gives_the_right_data_or_an_error(read, data):
    try:
        examples = read("altered.npz", data)
    except UsageError as error:
        assert "altered.npz" in str(error)
    else:
        assert contents(examples) == (X, LENGTHS, LABELS)


def test_damage_to_the_npz_index_cannot_hide_an_array(read):
    data = bytearray(npz(x=X, y=LABELS, lengths=LENGTHS))
    data[data.rindex(b"y.npy") - 14] = 255  # the length of y's comment, which now swallows the next entry
    with pytest.raises(UsageError, match="damaged"):
        read("a.npz", data)


TIMES, UNITS = [[0.0, 0.5, 0.5, 2.0], [], [1.25, 0.25]], [[0, 9, 9, 3], [], [8, 8]]


def test_heidelberg_files_keep_the_last_event_and_both_of_a_pair(read):
    train = read("train.h5", h5(TIMES, UNITS, ["a", "b", "a"]), steps=10)
    assert (train.channels, train.spikes, train.lengths.tolist()) == (10, True, [10, 10, 10])
    assert spikes(train) == [[0, 0, 0], [0, 2, 9], [0, 3, 9], [0, 9, 3], [2, 1, 8], [2, 6, 8]]

    later_and_wider = h5([[0.5, 2.5]], [[9, 16]], ["b"])
    splits, labels = prepare_splits(
        train, 0, read("test.h5", later_and_wider, steps=10, bin_width=train.bin_width), classes=True
    )
    assert (labels, spikes(splits["test"])) == (("a", "b"), [[0, 2, 9], [0, 12, 16]])
    assert {(part.channels, part.x.shape[2]) for part in splits.values()} == {(17, 3)}
    with pytest.raises(UsageError, match=r"test\.h5 has bins of 0\.25, but .*train\.h5 of 0\.2"):
        prepare_splits(train, 0, read("test.h5", later_and_wider, steps=10), classes=True)
    with pytest.raises(UsageError, match="has 701 channels, but"):
        prepare_splits(train, 0, read("test.h5", h5([[1]], [[700]], ["a"]), bin_width=train.bin_width), classes=True)


def test_heidelberg_files_are_never_dense(read):
    rng = np.random.default_rng(0)
    data = h5(rng.random((100, 300)), rng.integers(700, size=(100, 300)), np.arange(100) % 20)
    tracemalloc.start()
    examples = read("a.h5", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 100 * 700 / 2
    assert np.bitwise_count(examples.x).sum(axis=(1, 2)).tolist() == [300] * 100


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((TIMES, UNITS, None), {}, "no array labels"),
        ((TIMES, UNITS, [0, 1]), {}, "spikes/units has 3, labels has 2"),
        (([[0.1, np.nan]], [[1, 2]], [0]), {}, "example 0, event 1 has time nan"),
        (([[0.1, 0.2]], [[1]], [0]), {}, "example 0 must have one unit for each time"),
        ((TIMES, UNITS, [0, 1, 0]), {"channels": 9}, "example 0, event 1 is on channel 9"),
        ((TIMES, UNITS, [0, 1, 0]), {"bin_width": 1e-300}, "GB"),
    ],
)
def test_heidelberg_errors(read, arrays, options, message):
    with pytest.raises(UsageError, match=f"a.h5: .*{message}"):
        read("a.h5", h5(*arrays), **options)


def test_damage_that_hangs_or_crashes_the_hdf5_library_is_an_error(read, monkeypatch):
    monkeypatch.setattr(events, "PATIENCE", 0.3)
    clean = h5(TIMES, UNITS, [0, 1, 0])
    # The size of the heap's first object, and the kind of the first variable-length type.
    for at in (clean.index(b"GCOL") + 24, clean.index(b"\x19\0\0\0\x10\0\0\0") + 1):
        with pytest.raises(UsageError, match="damaged"):
            read("a.h5", clean[:at] + b"\xff" + clean[at + 1 :])


@settings(max_examples=6)
@given(damaged(h5(TIMES, UNITS, [0, 1, 0])))
def test_an_altered_heidelberg_file_keeps_its_events_or_gives_an_error(read, data):
    try:
        examples = read("altered.h5", data)
    except UsageError as error:
        assert "altered.h5" in str(error)
    else:
        assert np.bitwise_count(examples.x).sum(axis=(1, 2)).tolist() == [4, 0, 2]


def test_paths_that_cannot_be_read(read, tmp_path):
    for attempt, message in (
        (lambda: read_examples(tmp_path / "absent.ts"), "absent.ts: there is no such file"),
        (lambda: read_examples(tmp_path), "a folder must hold recordings"),
        (lambda: read("a.xls", "1,2"), r"\.npz, \.ts or \.h5. Save the sheet"),
        (lambda: read("shd.h5.gz", ""), "Unpack it"),
        (lambda: read("a.npz", TS), "not an .npz file"),
        (lambda: read("a.h5", TS), "not an HDF5 file"),
        (lambda: read("a.ts", TS, steps=0), "steps must be"),
    ):
        with pytest.raises(UsageError, match=message):
            attempt()


def test_aligned_series_of_a_ts_file_can_be_read_as_one_step(tmp_path):
    (path := tmp_path / "a.ts").write_text("@data\n1,2:4,8:a\n3,5:6,7:b\n")
    examples = read_examples(path, layout="flat")
    assert examples.x.tolist() == [[[1, 4, 2, 8]], [[3, 6, 5, 7]]]
    assert read_examples(path, like=examples).x.tolist() == examples.x.tolist()
    path.write_text(TS, encoding="utf-8")
    with pytest.raises(UsageError, match=r"line 10.*one length, but this has 2, not 3"):
        read_examples(path, layout="flat")
