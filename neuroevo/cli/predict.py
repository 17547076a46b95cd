"""`neuroevo predict`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.cli.eval import require_known
from neuroevo.data import Examples, read_examples
from neuroevo.data.examples import within
from neuroevo.formats import files
from neuroevo.model.policy import Policy, probabilities
from neuroevo.runs import stored


def predict_command(
    dir: str, file: str, /, *, out: Path | None = None, member: int | None = None, **given: Any
) -> None:
    """Writes the answers of a run's champion, or of a policy.npz, to a data file or a folder of recordings.

    The data needs no labels, and is read as the training data was. --task.NAME VALUE changes an option for reading it,
    as in --task.stride 10. A file that has moved is named again with --network.neuron FILE or --network.chip FILE.

    Args:
        out: the .csv file to write. By default the answers are printed.
        member: ask this member of the run's front or repertoire instead.
    """
    place, data = Path(dir), Path(file).expanduser()
    require_known(predict_command, given)
    options: dict[str, Any] = settings.check("task", read_examples, given["task"] | {"path": file})
    if out is not None:
        _check_target(out, data)

    policy = stored.champion_as_scored(place, given["network"], member)
    if policy.decoding.actions or policy.decoding.action_space:
        raise UsageError(f"{place} has learnt a control task, and predict is for data. Use neuroevo eval.")
    options |= {"path": data, "like": policy}
    answers = _answers(policy, read_examples(**options))
    text = answers.to_csv(index=False, lineterminator="\n")
    if out is None:
        sys.stdout.write(text)
    else:
        files.write(out, text)
        print(f"wrote {out}, with {len(answers):,} {'answer' if len(answers) == 1 else 'answers'}")


def _check_target(out: Path, data: Path) -> None:
    if out.exists() and data.exists() and out.samefile(data):
        raise UsageError(f"--out would overwrite {data}. Choose another name.")
    if data.is_dir() and any(path.is_relative_to(data.resolve()) for path in (out.resolve(), out.parent.resolve())):
        raise UsageError(
            f"--out is in {data}, where it would pass for a recording. Choose a place outside that folder."
        )
    if out.suffix.lower() != ".csv":
        raise UsageError(f"--out must end in .csv, but is {out}.")
    if not out.parent.is_dir():
        raise UsageError(f"the folder {out.parent} does not exist. Make it first.")
    if out.exists() and out.stat().st_size:
        with out.open("rb") as existing:
            if b"prediction" not in existing.readline(2**12):
                raise UsageError(f"--out would overwrite {out}, which holds no predictions. Choose another name.")


def _answers(policy: Policy, examples: Examples) -> pd.DataFrame:
    """A row for each example, or for each step where each has an answer."""
    outputs, lengths = policy._outputs(examples)
    table = pd.DataFrame(examples.where, index=range(len(examples)))
    if policy.decoding.readout == "steps":
        example, step = np.nonzero(within(lengths, outputs.shape[1]))
        table = (table.iloc[example] if table.shape[1] else pd.DataFrame({"example": example})).assign(step=step)
        outputs = outputs[example, step]
    if policy.labels is None:
        values = policy.decoding.value(outputs)
        names = ["prediction"] if policy.outputs == 1 else [f"prediction_{i}" for i in range(policy.outputs)]
        return table.assign(**dict(zip(names, values.T, strict=True)))
    shares = probabilities(outputs).round(6)
    columns = {f"probability_{label}": shares[:, i] for i, label in enumerate(policy.labels)}
    return table.assign(prediction=np.array(policy.labels, object)[outputs.argmax(-1)], **columns)
