"""The back end for a run, chosen on the shapes in which its task calls the network."""

import jax
import numpy as np

from neuroevo.cluster import collectives
from neuroevo.model import backends
from neuroevo.model.batches import Split
from neuroevo.model.genome import Coding
from neuroevo.model.net import Activity, build
from neuroevo.model.network import Network
from neuroevo.problems.task import Data, Task, judge


def for_run(name: str, task: Task, network: Network) -> str:
    """`auto` may rest on a timing, so every process takes what the first one found."""

    def choose() -> str:
        shapes = _call_shapes(task, network) if name == "auto" and jax.default_backend() != "cpu" else {}
        return backends.choose(name, network, task.inputs, task.outputs, **shapes)

    return collectives.first(choose)


def _call_shapes(task: Task, network: Network) -> dict[str, int]:
    """On how many rows of how many steps the task calls one candidate, as far as shapes tell."""
    data = task.data and task.data["train"]

    def activity(key: jax.Array, data: Data) -> Activity | None:
        params = Coding(network, task.inputs, task.outputs).fresh(key)
        net = build(network, params, np.zeros(task.inputs), np.ones(task.inputs), backend="xla")
        return judge(task, net, key, data).activity

    seen = jax.eval_shape(activity, jax.random.key(0), data)
    return {"rows": seen.steps.size if seen else 1, "steps": data.x.shape[1] if isinstance(data, Split) else 1}
