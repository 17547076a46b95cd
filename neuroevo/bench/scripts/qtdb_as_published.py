"""Scores runs on the QT Database's ECG traces as Yin, Corradi and Bohte do:

python -m neuroevo.bench.scripts.qtdb_as_published QTDB_test.mat RUN...

They leave out the first ten steps, and take a step's class to be the argmax of its one-hot row. So a step without a
label counts as class 0, where `neuroevo` does not count it at all.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.io

import neuroevo as ne

SKIPPED_STEPS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a .mat file with x [N, T, 4] and one-hot y [N, T, 6]")
    parser.add_argument("runs", type=Path, nargs="+", help="run folders of one seed each")
    arguments = parser.parse_args()

    arrays = scipy.io.loadmat(arguments.file)
    classes, labelled = arrays["y"].argmax(-1), arrays["y"].any(-1)
    published = []
    for run in arguments.runs:
        correct = ne.load(run).policy.predict(arrays["x"]) == classes
        published.append(correct[:, SKIPPED_STEPS:].mean())
        print(f"{run}: {published[-1]:.1%} as published, {correct[labelled].mean():.1%} of the labelled steps")
    if len(published) > 1:
        print(f"median as published: {np.median(published):.1%}")


if __name__ == "__main__":
    main()
