"""`neuroevo eval`."""

import json
from collections.abc import Sequence
from pathlib import Path

from neuroevo import cli
from neuroevo.base import settings
from neuroevo.base.errors import UsageError, unknown
from neuroevo.cli import flags
from neuroevo.engine import catalog
from neuroevo.engine.scoring import evaluate
from neuroevo.reports import console
from neuroevo.runs import config as configs
from neuroevo.runs import folder, start
from neuroevo.runs.train import report


def eval_command(arguments: Sequence[str]) -> None:
    parser = cli.Parser("eval", epilog="--task.NAME VALUE changes a setting of the task.")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--episodes", type=int, help="how many (as in the run's own test)")
    parser.add_argument("--seed", type=int, help="of the episodes (the run's)")
    parser.add_argument("--backend", default="auto", help="auto, xla, pallas or events")
    parser.add_argument("--json", action="store_true", help="print JSON")
    own, rest = parser.parse_known_args(arguments)
    given = flags.parse(rest)
    changes = given.pop("task")
    for name, value in given.items():
        if name not in flags.SECTIONS or value:
            raise unknown("flag", f"--{name}", ["--episodes", "--seed", "--backend", "--json", "--task.NAME"])

    config = start.stored_config(own.folder)
    # Paths in flags are from here, while the task is built where the run began.
    if changes and "name" in config["task"] and not configs.made_in_python(config["task"]):
        name, stored = config["task"].pop("name"), config["task"]
        config["task"] = {"name": name} | settings.check("task", catalog.task_factory(name), stored | changes)
    task = start.stored_task(own.folder, config, "ne.evaluate(ne.load(folder).policy, task)")
    neuron = config["network"].get("neuron")
    if configs.made_in_python(neuron):
        raise UsageError(f"the neuron of {own.folder} was built in Python: use ne.load(folder, neuron=...).")
    score = evaluate(
        folder.load(own.folder, neuron=neuron).policy,
        task,
        episodes=config.get("test_episodes", 1000) if own.episodes is None else own.episodes,
        seed=config.get("seed", 0) if own.seed is None else own.seed,
        backend=own.backend,
    )
    if own.json:
        print(json.dumps(report(score)))
    else:
        mean, rate = console.number(score, score.stderr), console.number(score.firing_rate)
        unit = "episodes" if task.data is None else "examples"
        print(f"test score {mean} over {score.count} {unit}, firing rate {rate}")
