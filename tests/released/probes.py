"""Questions that are put both to the release and to today's code. They use the public interface alone."""

import contextlib
import inspect
import io
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import neuroevo as ne
from neuroevo import cli
from released import FROZEN

SERIES = FROZEN / "stored" / "series.ts"
TASKS = {
    "cartpole": {"steps": 20},
    "swingup": {"steps": 20},
    "recall": {"delay": 5},
    "yinyang": {},
    "randman": {"examples": 20, "classes": 3, "steps": 10},
    "dataset": {"train": SERIES},
}
GENOME = {"layer0.bias": np.float32([0.4, -0.5, 1]), "layer0.input": np.float32([[0.5, -1, 0.3], [1, 0.2, -0.7]])}
STORED_GENERATIONS, RESUMED_GENERATIONS = 10, 3


def neuroevo(*arguments):
    """What a command prints. It must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:  # argparse's --help
            status = stop.code
    assert status == 0, arguments
    return printed.getvalue()


def flags(*command):
    """Those that begin a line of the command's help."""
    return sorted(set(re.findall(r"^ *(--[a-z.-]+)(?!\S)", neuroevo(*command, "--help"), re.MULTILINE)))


def section_flags(section, name):
    """The flags of one task or strategy, each with the words that --help shows as its value."""
    command = [name] if section == "task" else ["--strategy", name]
    lines = re.findall(rf"^  (--{section}\.\S+) ?(\S*)", neuroevo("run", *command, "--help"), re.MULTILINE)
    return dict(lines)


def signature(function):
    """Names, kinds and order, as source text. Defaults show as `None`, since tuned values may change."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty if _required(parameter) else None)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _required(parameter):
    return parameter.default is parameter.empty


def small_policy(inputs, outputs):
    rng = np.random.RandomState(0)
    shapes = {"layer0.input": (inputs, 6), "layer0.recurrent": (6, 6), "readout.weight": (6, outputs)}
    params = {name: rng.normal(0, 0.6, shape) for name, shape in shapes.items()}
    network = ne.Network(hidden=(6,), neuron="lif", recurrence="full", reset="zero", ticks=2, tau=10.0, readout_tau=2.0)
    return ne.Policy(network, params | {"layer0.bias": 0.2})


def instances(run):
    """One of each kind of object that a program can hold, from a stored run of cartpole."""
    run, task = ne.load(run), ne.task("cartpole", steps=3)
    net = run.policy.net(backend="xla")
    output = jax.eval_shape(lambda: net(jnp.ones((2, 4)), record=True))
    return {
        "Continuous": ne.Continuous(2),
        "Discrete": ne.Discrete(2),
        "Episode": ne.rollout(run.policy, task, 0, backend="xla"),
        "Evolution": ne.evolution(task, backend="xla"),
        "Examples": ne.read_examples(SERIES),
        "LowRank": ne.LowRank(np.ones((2, 2)), np.ones((2, 1)), np.ones((1, 2))),
        "Net": net,
        "Network": run.policy.network,
        "Neuron": ne.Neuron(lambda params, state, current, dt: (state, current), state={"v": 0.0}, params={}),
        "Output": output,
        "Activity": output.activity,
        "Policy": run.policy,
        "Run": run,
        "Score": ne.evaluate(run.policy, task, episodes=2, backend="xla"),
        "Strategy": ne.strategy("open_es"),
        "Task": task,
    }


def fitness(task):
    """The task's fitness and firing, for a fixed network and key."""
    net = small_policy(task.inputs, task.outputs).net(backend="xla")
    data = [] if task.data is None else [task.data["train"]]
    score, metrics = jax.jit(task.fitness)(net, jax.random.key(0), *data)
    return [float(score), float(np.sum(metrics["activity"].counts[0]))]


def candidates(strategy, state, members):
    """The population as `[P, genes]`, in the order in which `tell` takes its fitness."""

    def one(member, *sign):
        genome = strategy.decode(state, member, *sign) if strategy.decode else member
        return flat(genome)

    if not strategy.mirrored:
        return jax.vmap(one)(members)
    both = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(members, jnp.float32([1, -1]))
    return both.reshape(-1, both.shape[-1])


def flat(genome):
    dense = {name: x.base + x.left @ x.right if isinstance(x, ne.LowRank) else x for name, x in genome.items()}
    return ravel_pytree(dense)[0]


def centre_on_a_sphere(strategy):
    """Where a search stands after three generations."""

    def generation(state, key):
        ask_key, tell_key = jax.random.split(key)
        members, state = strategy.ask(ask_key, state)
        offsets = candidates(strategy, state, members) - jnp.linspace(-1, 1.3, 9)[None]
        return strategy.tell(tell_key, state, members, -(offsets**2).sum(1)), None

    @jax.jit
    def search(key):
        state = jax.lax.scan(generation, strategy.init(key, GENOME), jax.random.split(key, 3))[0]
        return flat(strategy.mean(state))

    return search(jax.random.key(0)).tolist()


def state_layout(state):
    """A checkpoint stores a strategy's state under these names, with these shapes and types."""
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return " ".join(
        sorted(f"{jax.tree_util.keystr(path)}:{x.dtype}{list(x.shape)}".replace(" ", "") for path, x in leaves)
    )


def copy_of(run, place):
    """A stored run, moved together with its data."""
    shutil.copy(SERIES, place)
    return shutil.copytree(run, place / run.name)


def evaluated(run):
    return json.loads(neuroevo("eval", run, "--json", "--backend", "xla"))


def resumed(run):
    """The metrics of the generations that follow, without those that a clock gives."""
    stored = len(ne.load(run).history)
    neuroevo("resume", run, "--generations", stored + RESUMED_GENERATIONS, "--quiet")
    lines = ne.load(run).history[stored:]
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def stored_runs():
    folders = [*(FROZEN.parents[1] / "fixtures" / "format1").iterdir(), *(FROZEN / "stored").iterdir()]
    return {folder.name: folder for folder in sorted(folders) if (folder / "config.toml").exists()}
