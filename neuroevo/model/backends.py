"""Turns `auto` into a back end, and refuses one that was asked for and cannot run."""

import functools
import time
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels.cell import outside_transforms
from neuroevo.kernels.layer import Unsupported
from neuroevo.model.genome import Coding
from neuroevo.model.net import build, cells_of
from neuroevo.model.network import Network, layers

PROBE_CANDIDATES, PROBE_STEPS = 32, 16
AGREEMENT = 0.9  # below this, a kernel is wrong and not just rounding otherwise
REPEATS, LONGEST_TIMING = 4, 2.0  # a timing stops after that many calls, or seconds

Response = tuple[jax.Array, tuple[jax.Array, ...]]  # readouts or scores, and each layer's spike counts


class Trial(NamedTuple):
    response: Response
    seconds: float
    nudged: Response | None = None  # with slightly other parameters: it shows how far the work amplifies rounding


Probe = Callable[[str], Trial]  # does the same work on whichever back end it is given

_verdicts: dict[Hashable, str | None] = {}


def choose(
    name: str, network: Network, inputs: int, outputs: int, *, own_probe: Callable[[], Probe] | None = None
) -> str:
    """The back end to use.

    `auto` takes an accelerator's kernel only if a trial shows it to be right and faster. `own_probe()` gives the work
    to try it on. Without one, it is tried on single steps of random inputs.
    """
    check_choice("back end", "pallas" if str(name).startswith("pallas:") else name, ("auto", *kernels.BACKENDS))
    devices.claim_cores()
    if name != "auto":
        _check_platform(name)
        return name
    if own_probe is None and is_ordered(network):
        return "xla"
    reasons = []
    for fast in kernels.FAST:
        try:
            backend = kernels.load(fast)
            if jax.default_backend() not in backend.PLATFORMS:
                continue
            for each in cells_of(network):
                backend.check(each)
            if backend.NEEDS_TRIAL:
                _check_by_trial(fast, network, inputs, outputs, own_probe)
            return fast
        except Unsupported as reason:
            reasons.append(f"not {fast}: {reason}")
    if reasons:
        _say(f"using the slower xla back end, {'; '.join(reasons)}.")
    return "xla"


def is_ordered(network: Network) -> bool:
    """Whether its chip saturates at each spike. A search may add a tick's spikes up first, but a policy must not."""
    return network.chip is not None and cells_of(network)[0].accumulator is not None


def _check_platform(name: str) -> None:
    try:
        backend = kernels.load(name)
    except Unsupported as reason:
        raise kernels.refusal(name, reason) from reason
    platform, own = jax.default_backend(), backend.PLATFORMS[0]
    if platform not in backend.PLATFORMS and not backend.INTERPRETS:
        raise UsageError(
            f"the {name} back end runs on a {own.upper()}, not a {platform}. Set JAX_PLATFORMS={own}, or use auto."
        )


@functools.cache
def _say(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def timed(respond: Callable[[], Response]) -> Trial:
    """The first call compiles, and the fastest of the others counts."""
    response, seconds = jax.block_until_ready(respond()), list[float]()
    while len(seconds) < REPEATS and sum(seconds) < LONGEST_TIMING:
        start = time.perf_counter()
        jax.block_until_ready(respond())
        seconds.append(time.perf_counter() - start)
    return Trial(response, min(seconds))


def probe(network: Network, inputs: int, outputs: int) -> Probe:
    """A few fresh networks, each taking single steps on random inputs."""
    coding = Coding(network, inputs, outputs)
    params = jax.vmap(coding.fresh)(jax.random.split(jax.random.key(0), PROBE_CANDIDATES))
    params["readout.weight"] += coding.genes["readout.weight"].scale
    x = jax.random.normal(jax.random.key(1), (PROBE_STEPS, inputs))
    if network.chip is not None and network.encoder == "current":
        x = x > 0

    def run(backend: str) -> Trial:
        @jax.jit
        @jax.vmap
        def respond(params: dict[str, jax.Array]) -> Response:
            net = build(network, params, jnp.zeros(inputs), jnp.ones(inputs), backend=backend)
            state, readout = jax.lax.scan(net.step, net.reset(), x)
            return readout, state.activity.counts

        return timed(lambda: respond(params))

    return run


def agreement(response: Response, reference: Trial) -> float:
    """The share of values that match, in the worst of the outputs.

    Rounding moves a few spikes, and a closed loop may then take another course. So a value may be off by a few times
    what the reference's own values move when its parameters are nudged.
    """

    def share(got: jax.Array, expected: jax.Array, nudged: jax.Array) -> float:
        with np.errstate(invalid="ignore"):
            moves = np.nan_to_num(np.subtract(nudged, expected, dtype=float), posinf=0, neginf=0)
        allowed = 1e-3 + 4 * np.sqrt(np.mean(moves**2))
        return float(np.isclose(got, expected, rtol=1e-3, atol=allowed, equal_nan=True).mean())

    nudged = reference.response if reference.nudged is None else reference.nudged
    return min(jax.tree.leaves(jax.tree.map(share, response, reference.response, nudged)))


def _check_by_trial(
    name: str, network: Network, inputs: int, outputs: int, own_probe: Callable[[], Probe] | None
) -> None:
    """Raises Unsupported unless the back end is right and faster on this device."""
    neurons = tuple((layer.size, network.chip or layer.neuron, layer.recurrence) for layer in layers(network))
    case = name, neurons, network.ticks, network.encoder, network.precision, network.max_delay, inputs, outputs
    with outside_transforms():
        if own_probe is not None:
            fault = _fault(name, own_probe())
        elif case in _verdicts:
            fault = _verdicts[case]
        else:
            fault = _verdicts[case] = _fault(name, probe(network, inputs, outputs))
    if fault:
        raise Unsupported(fault)


def _fault(name: str, run: Probe) -> str | None:
    reference = run("xla")
    try:
        trial = run(name)
    except Exception as error:  # an old card or a JAX without Triton can fail in any way
        return f"its kernel does not compile here ({(str(error) or type(error).__name__).splitlines()[0][:200]})"
    if agreement(trial.response, reference) < AGREEMENT:
        return "its kernel disagrees with the reference on this device"
    if trial.seconds > reference.seconds:
        return f"its kernel takes {trial.seconds / reference.seconds:.1f} times as long on these shapes"
    return None
