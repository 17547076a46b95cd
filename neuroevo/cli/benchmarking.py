"""`neuroevo bench`."""

import argparse
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from neuroevo import cli
from neuroevo.base import devices
from neuroevo.base.errors import RunError, check_choice, check_count, check_number
from neuroevo.bench import generations, indrnn, workloads
from neuroevo.bench.workloads import WORKLOADS, Workload
from neuroevo.engine import catalog
from neuroevo.model import backends

COLUMNS = {  # key: heading, factor, format
    "seconds": ("ms", 1e3, ".2f"),
    "speedup": ("speedup", 1, ".2f"),
    "ask_seconds": ("ask ms", 1e3, ".1f"),
    "evaluation_seconds": ("eval ms", 1e3, ".1f"),
    "tell_seconds": ("tell ms", 1e3, ".1f"),
    "steps_per_second": ("M steps/s", 1e-6, ".2f"),
    "synaptic_events_per_second": ("G events/s", 1e-9, ".2f"),
    "firing_rate": ("rate %", 100, ".1f"),
    "compile_seconds": ("compile s", 1, ".1f"),
    "peak_bytes": ("peak MB", 1e-6, ".0f"),
    "agreement": ("agree %", 100, ".1f"),
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser("bench")
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (all four), or indrnn"
    )
    parser.add_argument("--strategies", nargs="+", default=["open_es", "low_rank_es"], metavar="NAME")
    parser.add_argument("--backends", nargs="+", metavar="NAME", help="(the fast one for this device, and xla)")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.04], metavar="R", help="firing rates (0.04)")
    for name in ("population", "batch", "steps"):
        parser.add_argument(f"--{name}", type=int, metavar="N", help="in place of the workload's")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timed calls, at the least (3)")
    parser.add_argument("--blocks", action="store_true", help="time the pallas kernel's candidate block shapes")
    parser.add_argument("--check", action="store_true", help="check and time pallas against xla on this device")
    parser.add_argument("--no-baseline", action="store_true", help="leave the plain evosax program out")
    parser.add_argument("--no-split", action="store_true", help="do not time ask, evaluation and tell apart")
    parser.add_argument("--json", action="store_true", help="print a JSON object a line")
    own = parser.strict(arguments)
    for name in own.workloads:
        check_choice("workload", name, [*WORKLOADS, "indrnn"])
    for name in ("population", "batch", "steps", "repeats"):
        if getattr(own, name) is not None:
            check_count(f"--{name}", getattr(own, name), high=10**6)
    for rate in own.rates:
        check_number("--rates", rate, high=0.9, strict=True)
    for strategy in own.strategies:
        catalog.strategy(strategy, population=own.population or 64)
    for backend in own.backends or ():
        backends.choose(backend, workloads.network(WORKLOADS["control-64"]), 1, 1)
    return own


def _backends(own: argparse.Namespace, shape: Workload) -> list[str]:
    if own.blocks:
        from neuroevo.kernels import pallas

        return [f"pallas:{blocks}".rstrip(":") for blocks in pallas.candidates(shape.hidden, shape.batch, "full")]
    return own.backends or ["pallas" if own.check or jax.default_backend() != "cpu" else "events", "xla"]


def _rows(own: argparse.Namespace, name: str) -> Iterator[dict[str, Any]]:
    if name == "indrnn":
        yield from indrnn.rows(own.steps or 1000, own.repeats)
        return
    sizes = {key: getattr(own, key) for key in ("population", "batch", "steps") if getattr(own, key)}
    shape, split = WORKLOADS[name]._replace(**sizes), not (own.no_split or own.blocks or own.check)
    plain = None if own.no_baseline else generations.baseline(shape, own.repeats, split)

    def whole(strategy: str, row: dict[str, Any]) -> dict[str, Any]:
        speed = {"steps_per_second": shape.population * shape.batch * shape.steps / row["seconds"]}
        speed |= {"speedup": plain["seconds"] / row["seconds"]} if plain else {}
        return {"workload": name, "strategy": strategy} | row | speed

    if plain:
        yield whole("Open_ES", {"backend": "baseline"} | plain)
    for strategy in own.strategies:
        thresholds: dict[float, float] = {}
        for backend in _backends(own, shape):
            extra = {"agreement": generations.agreement(shape, backend)} if own.check and backend != "xla" else {}
            try:
                subject = generations.Subject(shape, strategy, backend)
            except Exception as error:
                if not own.blocks:
                    raise
                warnings.warn(f"{backend} does not compile here: {str(error)[:200]}", stacklevel=1)
                continue
            for rate in own.rates:
                if rate not in thresholds:  # found on the first back end, and the same on the others
                    thresholds[rate] = subject.threshold_for(rate)
                yield whole(strategy, subject.measure(thresholds[rate], own.repeats, split) | extra)


def bench_command(arguments: Sequence[str]) -> None:
    own, present = _parse(arguments), devices.available()
    machine = {"devices": f"{len(present)} x {present[0].device_kind}", "jax": jax.__version__}
    columns = {key: column for key, column in COLUMNS.items() if key != "agreement" or own.check}
    if not own.json:
        print(f"{machine['devices']}, JAX {machine['jax']}; the median time of a generation")
        print(f"{'workload':<12}{'strategy':<12}" + "".join(f"{c[0]:>11}" for c in columns.values()) + "  back end")
    sound = True
    for name in own.workloads or WORKLOADS:
        for row in _rows(own, name):
            sound &= row.get("agreement", 1) >= backends.AGREEMENT
            cells = [
                format(row[key] * factor, style) if key in row else "-" for key, (_, factor, style) in columns.items()
            ]
            text = f"{name:<12}{row.get('strategy', ''):<12}" + "".join(f"{cell:>11}" for cell in cells)
            print(json.dumps(row | machine) if own.json else f"{text}  {row['backend']}", flush=True)
    if not sound:
        raise RunError("the pallas kernel disagrees with the reference on this device. Use --backend xla.")
