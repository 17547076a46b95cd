"""Runs default settings on many problems, and prints a row of docs/defaults.md for each:

python -m neuroevo.bench.scripts.defaults [NAME...] [--strategy NAME] [--seeds 0 1 2]

It needs the extras `test` and `gymnax`, and the data that data_sets.py describes.
"""

import argparse
import dataclasses
import tempfile
import time

import numpy as np
from sklearn import ensemble, linear_model, metrics, pipeline, preprocessing

import neuroevo as ne
from neuroevo.bench.scripts import data_sets


def untuned(name, **settings):
    return lambda: dataclasses.replace(ne.task(name, **settings), defaults=None, gradient_defaults=None)


# The defaults were chosen on the first of these, and not on the second.
CHOSEN_ON = {
    "quadrotor": untuned("quadrotor", episodes=4),
    "swingup": untuned("swingup"),
    "cartpole": untuned("cartpole"),
    "MountainCarContinuous": untuned("gymnax", env="MountainCarContinuous-v0"),
    "Catch": untuned("gymnax", env="Catch-bsuite"),
}
HELD_BACK = {
    "dock": untuned("dock"),
    "Acrobot": untuned("gymnax", env="Acrobot-v1"),
    "Pendulum": untuned("gymnax", env="Pendulum-v1"),
    "MountainCar": untuned("gymnax", env="MountainCar-v0"),
    "Reacher": untuned("gymnax", env="Reacher-misc"),
    "MemoryChain": untuned("gymnax", env="MemoryChain-bsuite"),
    "PointRobot": untuned("gymnax", env="PointRobot-misc"),
}
CONTROL, DATA = CHOSEN_ON | HELD_BACK, data_sets.CHOSEN_ON | data_sets.HELD_BACK


def flat(x, steps):
    """Each example as one row. A short series is padded with zeros."""
    return np.stack([np.pad(each, [(0, steps - len(each))] + [(0, 0)] * (each.ndim - 1)).ravel() for each in x])


def data_baselines(train, test, score):
    """A linear model and a forest, from scikit-learn. Unlike the network, they also learn from its validation rows."""
    if np.ndim(train[1]) > 1:  # a label for each step
        return []
    steps = max(len(each) for x, _ in (train, test) for each in x)
    weight = "balanced" if score == "balanced_accuracy" else None
    if score == "r2":
        linear, forest = linear_model.RidgeCV(), ensemble.RandomForestRegressor(random_state=0)
    else:
        linear = linear_model.LogisticRegression(max_iter=1000, class_weight=weight)
        forest = ensemble.RandomForestClassifier(random_state=0, class_weight=weight)
    models = pipeline.make_pipeline(preprocessing.StandardScaler(), linear), forest
    guesses = [model.fit(flat(train[0], steps), train[1]).predict(flat(test[0], steps)) for model in models]
    return [getattr(metrics, f"{score}_score")(test[1], guess) for guess in guesses]


def row(name, strategy, seeds):
    if name in DATA:
        train, test = DATA[name]()
        task = (ne.regression if np.asarray(train[1]).dtype.kind == "f" else ne.classification)(train=train, test=test)
    else:
        task = CONTROL[name]()
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        runs = ne.evolve(task, strategy=strategy, seeds=seeds, out=f"{folder}/runs", quiet=True)
        seconds = (time.process_time() - began) / len(seeds)
        results = [run.result for run in runs]
    others = data_baselines(train, test, results[0]["score_name"]) if name in DATA else [results[0]["test_idle_score"]]
    scores, rates, lengths = (
        [each[key] for each in results] for key in ("test_score", "test_firing_rate", "generations")
    )
    cells = [name, f"{np.median(scores):.4g}", f"{min(scores):.4g} to {max(scores):.4g}", *(f"{x:.4g}" for x in others)]
    return [*cells, f"{np.median(lengths):,.0f}", f"{np.median(rates):.0%}", f"{seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*CONTROL, *DATA], help="by default, all")
    parser.add_argument("--strategy")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    print("| problem | test score | range | baselines | generations | firing rate | CPU seconds a run |")
    for name in arguments.names:
        print("|", " | ".join(row(name, arguments.strategy, arguments.seeds)), "|", flush=True)


if __name__ == "__main__":
    main()
