"""Turns `auto` into a back end, and refuses one that was asked for and cannot run."""

import functools
import time
import warnings
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import cell
from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.outside import outside_transforms
from neuroevo.model.genome import Coding
from neuroevo.model.net import build
from neuroevo.model.network import Network, layers

PROBE_CANDIDATES, PROBE_STEPS = 32, 16
AGREEMENT = 0.9  # below this, a kernel is wrong and not just rounding otherwise

Response = tuple[jax.Array, tuple[jax.Array, ...]]  # readouts, and each layer's spike counts
Probe = Callable[[str], tuple[Response, float]]

_verdicts: dict[Hashable, str | None] = {}


def choose(name: str, network: Network, inputs: int, outputs: int, *, rows: int = 1, steps: int = 1) -> str:
    """The back end to use. A candidate's net is called on `rows` examples of `steps` steps at a time."""
    check_choice("back end", "pallas" if str(name).startswith("pallas:") else name, ("auto", *kernels.BACKENDS))
    devices.claim_cores()
    if name != "auto":
        _check_platform(name)
        return name
    reasons = []
    for fast in kernels.FAST:
        try:
            backend = kernels.load(fast)
            if jax.default_backend() not in backend.PLATFORMS:
                continue
            for layer in layers(network):
                backend.check(cell.trace(layer.neuron, network.dt))
            if backend.NEEDS_TRIAL:
                check_by_trial(fast, network, inputs, outputs, rows, steps)
            return fast
        except Unsupported as reason:
            reasons.append(f"not {fast}: {reason}")
    if reasons:
        _say(f"using the slower xla back end, {'; '.join(reasons)}.")
    return "xla"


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


def probe(network: Network, inputs: int, outputs: int, rows: int, steps: int) -> Probe:
    """A function that runs a small population of these shapes on a back end, and gives its outputs and seconds."""
    coding, calls = Coding(network, inputs, outputs), PROBE_STEPS // min(steps, PROBE_STEPS)
    params = jax.vmap(coding.fresh)(jax.random.split(jax.random.key(0), PROBE_CANDIDATES))
    params["readout.weight"] += coding.genes["readout.weight"].scale
    x = jax.random.normal(jax.random.key(1), (rows, calls, min(steps, PROBE_STEPS), inputs))

    def run(backend: str) -> tuple[Response, float]:
        def one(params: dict[str, jax.Array], x: jax.Array) -> Response:
            net = build(network, params, jnp.zeros(inputs), jnp.ones(inputs), backend=backend)
            if steps > 1:
                return net(x[0])[:2]
            state, readout = jax.lax.scan(net.step, net.reset(), x[:, 0])
            return readout, state.activity.counts

        compiled, seconds = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None))), []
        for _ in range(5):
            start = time.perf_counter()
            result = jax.block_until_ready(compiled(params, x))
            seconds.append(time.perf_counter() - start)
        return result, min(seconds)

    return run


def agreement(a: Response, b: Response) -> float:
    """The share of equal values, in the worst of the outputs. Rounding moves a few spikes, so it can be under 1."""
    return min(jax.tree.leaves(jax.tree.map(lambda x, y: float(np.isclose(x, y, 1e-3, 1e-3).mean()), a, b)))


def check_by_trial(name: str, network: Network, inputs: int, outputs: int, rows: int, steps: int) -> None:
    """Raises Unsupported unless the back end is right and faster on this device. Each shape is tried once."""
    neurons = tuple((layer.size, layer.neuron, layer.recurrence) for layer in layers(network))
    case = name, neurons, network.ticks, network.encoder, network.precision, inputs, outputs, rows, steps
    if case not in _verdicts:
        with outside_transforms():
            _verdicts[case] = _fault(name, probe(network, inputs, outputs, rows, steps))
    if _verdicts[case]:
        raise Unsupported(_verdicts[case])


def _fault(name: str, run: Probe) -> str | None:
    expected, reference_seconds = run("xla")
    try:
        got, seconds = run(name)
    except Exception as error:  # an old card or a JAX without Triton can fail in any way
        return f"its kernel does not compile here ({(str(error) or type(error).__name__).splitlines()[0][:200]})"
    if agreement(got, expected) < AGREEMENT:
        return "its kernel disagrees with the reference on this device"
    if seconds > reference_seconds:
        return f"its kernel takes {seconds / reference_seconds:.1f} times as long on these shapes"
    return None
