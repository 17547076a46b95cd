"""The rows of `neuroevo bench`: each strategy and back end on a workload, beside the program written by hand."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from neuroevo.base.errors import warn
from neuroevo.bench import baseline, indrnn, parity, timing
from neuroevo.bench.timing import Effort, Speed, Window
from neuroevo.bench.workloads import WORKLOADS, Workload

Row = dict[str, Any]  # a `Speed`'s fields, and what else is known of it


class Comparison(NamedTuple):
    """The command's flags, whose help says what each means."""

    strategies: Sequence[str]
    backends: Sequence[str]
    seeds: Sequence[int]
    window: Window
    rates: Sequence[float]
    sizes: Mapping[str, Any]  # in place of a workload's own
    effort: Effort
    blocks: bool
    check: bool
    baseline: bool
    split: bool

    @property
    def of_runs(self) -> bool:
        """A look at the kernels takes one generation, unless there is a firing rate that a run must steer to."""
        return bool(self.rates) or not (self.check or self.blocks)


def rows(wanted: Comparison, name: str) -> Iterator[Row]:
    """For a workload, or "indrnn". Each is measured when it is asked for."""
    measured = _indrnn_rows(wanted) if name == "indrnn" else _workload_rows(wanted, name)
    by_hand = None
    for row in measured:
        if row["backend"] in ("baseline", "scan"):  # it comes first
            by_hand = row["seconds"]
        yield {"workload": name} | row | ({"speedup": by_hand / row["seconds"]} if by_hand else {})


def _row(speed: Speed, **more: object) -> Row:
    return {name: value for name, value in (speed._asdict() | more).items() if value is not None}


def _indrnn_rows(wanted: Comparison) -> Iterator[Row]:
    for method in indrnn.methods():
        yield _row(indrnn.compiled(method, wanted.sizes.get("steps", indrnn.STEPS), wanted.effort)())


def _workload_rows(wanted: Comparison, name: str) -> Iterator[Row]:
    shape = WORKLOADS[name]._replace(**wanted.sizes)
    steps = shape.population * shape.batch * shape.steps
    if wanted.baseline:
        speed = baseline.compiled(shape, wanted.effort)()
        yield _row(speed, strategy="Open_ES", steps_per_second=steps / speed.seconds)
    for strategy in wanted.strategies:
        shared: Row = {"strategy": strategy}
        if wanted.split and not (wanted.blocks or wanted.check):
            shared["search_seconds"] = timing.search_seconds(shape, strategy, wanted.effort)
        offered = timing.block_shapes(shape.hidden, shape.batch, episodes=shape.closed_loop)
        for backend in offered if wanted.blocks else wanted.backends:
            try:
                for row in _backend_rows(wanted, name, shape, strategy, backend):
                    yield row | shared | {"steps_per_second": steps / row["seconds"]}
            except Exception as error:  # a block shape can overflow the chip in any way
                if not wanted.blocks:
                    raise
                warn(f"{backend} does not compile here: {str(error)[:200]}")


def _backend_rows(wanted: Comparison, name: str, shape: Workload, strategy: str, backend: str) -> Iterator[Row]:
    agreement = None
    if wanted.check and backend != "xla":
        agreement = parity.check(parity.Kind(name, strategy=strategy, network={}), shape, backend).agreement
    if not wanted.of_runs:
        yield _row(timing.first_generation(shape, strategy, backend, wanted.effort)(), agreement=agreement)
        return
    targets: Sequence[float | None] = wanted.rates
    for rate in targets or [None]:
        speed = timing.default_runs(shape, strategy, backend, wanted.seeds, wanted.window, rate)
        yield _row(speed, firing_target=rate, agreement=agreement)
