"""Scores the defaults on small real data sets, beside a linear model and the nearest neighbour:

pip install scikit-learn && pip install --no-deps aeon
python -m neuroevo.bench.scripts.small_sets [NAME...] [--seed N] [--flat] [--held-out]

The series are those that aeon ships, with their own test files. Of scikit-learn's tables, 30% are the test set.
The baselines see an example as one row of standardised numbers, and also learn from the validation examples.
"""

import argparse
import importlib.metadata
import tempfile

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import neuroevo as ne

SERIES = ("ItalyPowerDemand", "GunPoint", "ArrowHead", "BasicMotions")
TABLES = ("wine", "breast_cancer", "digits", "diabetes")
REGRESSIONS = ("diabetes",)
TEST_SHARE = 0.3

Pair = tuple[np.ndarray, np.ndarray]  # x [N, T, C] and y [N]


def divide(name: str, pair: Pair) -> tuple[Pair, Pair]:
    strata = None if name in REGRESSIONS else pair[1]
    x, x_test, y, y_test = train_test_split(*pair, test_size=TEST_SHARE, stratify=strata, random_state=0)
    return (x, y), (x_test, y_test)


def read(name: str) -> tuple[Pair, Pair]:
    """The training set and the test set."""
    if name in TABLES:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        return divide(name, (x[:, None], y))
    folder = importlib.metadata.distribution("aeon").locate_file(f"aeon/datasets/data/{name}")
    train, test = (ne.read_examples(f"{folder}/{name}_{split}.ts") for split in ("TRAIN", "TEST"))
    return (train.x, np.asarray(train.y, str)), (test.x, np.asarray(test.y, str))


def baselines(name: str, train: Pair, test: Pair) -> list[float]:
    """The scores of the linear model and of the nearest neighbour, counted as neuroevo's are."""
    mean, deviation = train[0].mean((0, 1)), train[0].std((0, 1))
    x, x_test = (((x - mean) / np.where(deviation > 0, deviation, 1)).reshape(len(x), -1) for x, _ in (train, test))
    if name in REGRESSIONS:
        errors = (model.fit(x, train[1]).predict(x_test) - test[1] for model in (RidgeCV(), KNeighborsRegressor(1)))
        return [1 - np.mean(error**2) / train[1].var() for error in errors]
    models = LogisticRegression(max_iter=5000), KNeighborsClassifier(1)
    return [model.fit(x, train[1]).score(x_test, test[1]) for model in models]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=SERIES + TABLES, help=", ".join(SERIES + TABLES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flat", action="store_true", help="give the network a whole series as one step")
    parser.add_argument("--held-out", action="store_true", help="for tuning: test on 30%% of the training set instead")
    arguments = parser.parse_args()

    print("| data | training examples | test examples | neuroevo | linear | nearest neighbour |\n" + "|---" * 6 + "|")
    for name in arguments.names:
        train, test = read(name)
        if arguments.held_out:
            train, test = divide(name, train)
        given = [(x.reshape(len(x), -1) if arguments.flat else x, y) for x, y in (train, test)]
        task = (ne.regression if name in REGRESSIONS else ne.classification)(train=given[0], test=given[1])
        with tempfile.TemporaryDirectory() as folder:
            run = ne.evolve(task, seed=arguments.seed, out=f"{folder}/run", quiet=True)
            scores = [run.result["test_score"], *baselines(name, train, test)]
        cells = (format(score, ".3f" if name in REGRESSIONS else ".1%") for score in scores)
        print(f"| {name} | {len(train[1]):,} | {len(test[1]):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
