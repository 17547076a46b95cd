"""Writes frozen/ from a checkout of the release. It is kept to show where each recorded value comes from.

git worktree add ../release 0f0fbe4
PYTHONPATH=../release:tests python -P -m released.record
"""

import contextlib
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import examples
import jax
import numpy as np

import neuroevo as ne
from released import FROZEN, probes

RELEASE = Path(ne.__file__).parents[1]
COMMANDS = ("run", "resume", "eval", "compare", "export", "bench", "list")
SHORT = f"--generations {probes.STORED_GENERATIONS} --validate-every 5 --test-episodes 128 --backend xla --quiet"


def write(name, content):
    """JSON with a line for each entry."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (FROZEN / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def copy_shipped_files():
    for folder in ("tasks", "strategies", "configs"):
        shutil.copytree(RELEASE / folder, FROZEN / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (FROZEN / "manual").mkdir()
    for page in [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]:
        if blocks := [block[0] for block in examples.BLOCK.finditer(page.read_text())]:
            (FROZEN / "manual" / page.name).write_text("\n\n".join(blocks) + "\n")


def write_series(path):
    """Noisy ramps of unequal lengths, whose labels are words."""
    rng = np.random.RandomState(0)
    lines = ["@problemName ramps", "@univariate false", "@equalLength false", "@classLabel true up flat down", "@data"]
    for label in rng.choice(["up", "flat", "down"], 60):
        ramp = np.arange(rng.randint(4, 8)) * {"up": 0.3, "flat": 0, "down": -0.3}[label]
        channels = [ramp + rng.normal(size=len(ramp)), rng.normal(5, 2, len(ramp))]
        lines.append(":".join([*(",".join(f"{x:.1f}" for x in channel) for channel in channels), label]))
    path.write_text("\n".join(lines) + "\n")


def make_runs():
    """Two more runs beside those in fixtures/format1. They look as if they had been moved here from /elsewhere."""
    with tempfile.TemporaryDirectory() as place, contextlib.chdir(place):
        write_series(Path("series.ts"))
        np.savez("sparse.npz", **{"layer0.recurrent": np.random.RandomState(0).rand(8, 8) < 0.4})
        swingup = f"run swingup --task.steps 30 --strategy.population 16 {SHORT}"
        network = "--network.hidden 8 --network.neuron cuba --network.evolve weights bias tau"
        probes.neuroevo(*f"{swingup} {network} --network.mask sparse.npz --out first".split())
        probes.neuroevo(*f"{swingup} --strategy sep_cma_es --init first --spike-cost 0.5 --out continued".split())
        dataset = "run dataset --task.train series.ts --task.batch 16 --network.hidden 8 6 --network.neuron alif lif"
        probes.neuroevo(*f"{dataset} --strategy pgpe --strategy.population 16 {SHORT} --out datafile".split())
        (FROZEN / "stored").mkdir()
        shutil.copy("series.ts", probes.SERIES)
        for name in ("continued", "datafile"):
            left_out = shutil.ignore_patterns(".lock", "events.*", "*.previous.npz")
            run = shutil.copytree(name, FROZEN / "stored" / name, ignore=left_out)
            for path in (run / "config.toml", run / "sources.json"):
                path.write_text(path.read_text().replace(place, "/elsewhere"))


def members(instance):
    """Public attributes as None, and methods with their arguments."""
    inherited = dir(tuple) if isinstance(instance, tuple) else dir(float) if isinstance(instance, float) else []
    names = [name for name in dir(instance) if not name.startswith("_") and name not in inherited]
    found = {name: getattr(instance, name) for name in names + ["__call__"] * callable(instance)}
    return {name: probes.signature(value) if inspect.ismethod(value) else None for name, value in found.items()}


def record_interface():
    write("names", {name: None if name == "UsageError" else probes.signature(getattr(ne, name)) for name in ne.__all__})
    write("members", {name: members(x) for name, x in probes.instances(probes.stored_runs()["control"]).items()})
    write("commands", {command: probes.flags(command) for command in COMMANDS})
    write("tasks", {path.stem: probes.section_flags("task", path.stem) for path in sorted(FROZEN.glob("tasks/*.py"))})
    listed = probes.neuroevo("list").partition("from evosax:")[2].partition("neurons:")[0].replace(",", " ").split()
    names = [path.stem for path in sorted(FROZEN.glob("strategies/*.py"))] + listed
    write("strategies", {name: probes.section_flags("strategy", name) for name in names})
    inits = {name: ne.strategy(name, population=32).init for name in names}
    states = {name: jax.eval_shape(init, jax.random.key(0), probes.GENOME) for name, init in inits.items()}
    write("states", {name: probes.state_layout(state) for name, state in states.items()})


def record_answers():
    answers = {}
    for name, settings in probes.TASKS.items():
        answers[f"task {name}"] = probes.fitness(ne.task(name, **settings))
    for path in sorted(FROZEN.glob("strategies/*.py")):
        answers[f"strategy {path.stem}"] = probes.centre_on_a_sphere(ne.strategy(path.stem, population=16))
    for name, run in probes.stored_runs().items():
        with tempfile.TemporaryDirectory() as place:
            copy = probes.copy_of(run, Path(place))
            answers[f"evaluated {name}"] = probes.evaluated(copy)
            answers[f"resumed {name}"] = probes.resumed(copy)
    write("answers", answers)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    FROZEN.mkdir()
    copy_shipped_files()
    make_runs()
    record_interface()
    record_answers()
