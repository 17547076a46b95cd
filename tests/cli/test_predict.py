"""`neuroevo predict`, and the way from a folder of recordings to firmware."""

import re
import shutil
from pathlib import Path

import examples
import numpy as np
import pandas as pd
import pytest
from c_helpers import build, execute, need_multiply_add, random_policy, run_c, run_on_avr
from run_helpers import FIXTURES, neuroevo, result

import neuroevo as ne
from neuroevo.model.decoding import Decoding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE_RUN = FIXTURES / "format2" / "table"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_stored_run_answers_a_table_without_labels():
    fruit = pd.read_csv(FIXTURES / "format2" / "fruit.csv")
    fruit[["colour", "grams"]].to_csv("new.csv", index=False)
    for _ in range(2):  # earlier answers may be replaced
        assert neuroevo("predict", TABLE_RUN, "new.csv", "--out", "answers.csv") == 0
    answers, policy = pd.read_csv("answers.csv"), ne.load(TABLE_RUN).policy
    assert list(answers) == ["prediction", "probability_apple", "probability_lime", "probability_plum"]
    assert answers.prediction.tolist() == policy.predict(fruit).tolist()
    assert answers.iloc[:, 1:].to_numpy() == pytest.approx(policy.predict_proba(fruit), abs=1e-6)


@pytest.mark.slow
def test_a_run_of_format_1_answers(capsys):
    run, data = FIXTURES / "format1" / "datafile", FIXTURES / "format1" / "series.ts"
    assert neuroevo("predict", run, data) == 0
    answers = [line.split(",")[0] for line in capsys.readouterr().out.split()]
    assert answers == ["prediction", *ne.load(run).policy.predict(ne.read_examples(data))]


@pytest.mark.slow
def test_values_for_each_step_are_in_the_targets_units():
    policy = random_policy(outputs=2, hidden=(8,), decoding=Decoding(offset=(1e3, -5.0), spread=(20.0, 1.0)))
    x = np.random.default_rng(0).normal(size=(2, 4, 5))
    ne.save_policy(policy, "policy.npz")
    np.savez("new.npz", x=x, lengths=[4, 2])
    assert neuroevo("predict", "policy.npz", "new.npz", "--out", "answers.csv") == 0
    answers = pd.read_csv("answers.csv")
    assert answers[["example", "step"]].to_numpy().tolist() == [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1]]
    wanted = policy.predict(x).reshape(8, 2)[:6]
    assert answers[["prediction_0", "prediction_1"]].to_numpy() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("run", "data", "flags", "message"),
    [
        (TABLE_RUN, "data/new.csv", ["--out", "data/../data/new.csv"], "would overwrite"),
        (TABLE_RUN, "data/new.csv", ["--out", "other.csv"], "holds no predictions"),
        (TABLE_RUN, "data", ["--out", "data/answers.csv"], "outside that folder"),
        (TABLE_RUN, "data", ["--out", "answers.npz"], "must end in .csv"),
        (TABLE_RUN, "data", ["--task.strife", "3"], "task.stride"),
        (TABLE_RUN, "other.csv", [], "lacks columns of the training file: 'colour'"),
        (FIXTURES / "format2" / "control", "other.csv", [], "control task"),
    ],
)
def test_mistakes_are_refused_and_lose_nothing(run, data, flags, message, capsys):
    Path("data").mkdir()
    given = {Path("data/new.csv"): "grams,colour,prediction\n70,green,x\n", Path("other.csv"): "grams,size\n70,3\n"}
    for path, text in given.items():
        path.write_text(text)
    assert neuroevo("predict", run, data, *flags) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_text() for path in Path().rglob("*.*")} == given


def accuracy_of_stream(table, labels):
    """Of the C in this folder, which is never reset, over the windows in which the gesture stays the same."""
    _, results = run_c(Path.cwd(), table[["ax", "ay", "az"]], flags=["-O2"])
    answers = np.array(labels)[results[49::50]]
    truth = table.gesture.to_numpy()[: 50 * len(answers)].reshape(-1, 50)
    return answers, (answers == truth[:, 0])[(truth == truth[:, :1]).all(1)]


@pytest.mark.slow
def test_from_a_folder_to_firmware_in_three_commands(optimised, capsys):
    need_multiply_add()
    exec(examples.read(Path(__file__).parents[2] / "docs" / "recordings.md").files["record.py"], {})
    data = ["--task.train", "sessions", "--task.label", "gesture", "--task.window", 50]
    assert neuroevo("run", "dataset", *data, "--network.hidden", 48, "--generations", 100, "--out", "run") == 0
    assert neuroevo("predict", "run", "sessions", "--out", "answers.csv") == 0
    assert neuroevo("export", "run", "net.c", "--precision", "int8", "--test-set") == 0
    before, after = map(float, re.findall(r"rounding: +([\d.]+)", capsys.readouterr().out))
    assert before == pytest.approx(result(Path("run"))["test_score"], abs=1e-4) and after > 0.8
    assert f"accuracy {after:.4f}" in execute(build(Path.cwd(), "net.c", "net_test.c")).decode()

    # The recordings of the people who were held out, as they were made, and with their gestures shuffled.
    policy, predicted = ne.load("run").policy, pd.read_csv("answers.csv")
    tested = ne.task("dataset", train="sessions", label="gesture", window=50).data["test"].x
    windows, rng = ne.read_examples("sessions", like=policy), np.random.default_rng(0)
    held_out = {name for (name, *_), x in zip(windows.where, windows.x, strict=True) if (x == tested).all((1, 2)).any()}
    assert predicted.time.tolist() == (predicted.start / 50).tolist()
    assert "#define NET_INTERVAL 0.02f" in Path("net.h").read_text()
    in_order, shuffled = [], []
    for name in sorted(held_out):
        table = pd.read_csv(Path("sessions", name))
        answers, right = accuracy_of_stream(table, policy.labels)
        assert np.mean(answers == predicted.prediction[predicted.file == name]) > 0.9  # those are not rounded
        in_order += list(right)
        gestures = [rows for _, rows in table.groupby((table.gesture != table.gesture.shift()).cumsum())]
        mixed_up = pd.concat(gestures[i] for _ in range(10) for i in rng.permutation(len(gestures)))
        shuffled += list(accuracy_of_stream(mixed_up, policy.labels)[1])
    assert len(held_out) == 2 and np.mean(in_order) == pytest.approx(after, abs=1e-4)
    assert np.mean(shuffled) == pytest.approx(after, abs=0.05)

    assert neuroevo("run", "dataset", *data[:4], "--init", "run", "--generations", 1, "--out", "more") == 0
    assert ne.load("more").policy.window == 50

    shutil.move("sessions/person0.csv", "sessions/ann.csv")
    assert neuroevo("resume", "run", "--generations", 101) == 2
    assert "sessions (task.train)" in capsys.readouterr().err

    assert neuroevo("export", "run", "net.c", "--precision", "int8", "--self-test") == 0
    assert run_on_avr(Path.cwd(), "atmega328p")  # an Arduino Uno
