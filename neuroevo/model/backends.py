"""Turns `auto` into a back end, and refuses one that was asked for and cannot run."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import cell
from neuroevo.model.genome import Coding
from neuroevo.model.net import build
from neuroevo.model.network import Network, layers

PROBE_CANDIDATES, PROBE_STEPS = 32, 16
AGREEMENT = 0.9  # below this, a kernel is wrong and not just rounding otherwise


def choose(name: str, network: Network, inputs: int, outputs: int, *, rows: int = 1, steps: int = 1) -> str:
    """The back end to use. A candidate's net is called on `rows` examples of `steps` steps at a time."""
    check_choice("back end", "pallas" if str(name).startswith("pallas:") else name, ("auto", *kernels.BACKENDS))
    devices.claim_cores()
    platform = jax.default_backend()
    if name == "events" and platform != "cpu":
        raise UsageError(f"the events back end runs on a CPU, not a {platform}. Set JAX_PLATFORMS=cpu, or use auto.")
    if name != "auto":
        return name
    fast = "events" if platform == "cpu" else "pallas"
    reason = _against_events(network) if fast == "events" else against_pallas(network, inputs, outputs, rows, steps)
    if reason:
        _say(f"using the slower xla back end, not {fast}: {reason}.")
    return "xla" if reason else fast


@functools.cache
def _say(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _against_events(network: Network) -> str | None:
    cells = [cell.trace(layer.neuron, network.dt) for layer in layers(network)]
    try:
        from neuroevo.kernels.events import ffi, update

        ffi.check_abi()
        for traced in cells:
            update.check(traced)
    except (kernels.Unsupported, ImportError, OSError) as reason:
        return str(reason)
    return None


def probe(network: Network, inputs: int, outputs: int, rows: int, steps: int) -> Callable[[str], tuple[Any, float]]:
    """A function that runs a small population of these shapes on a back end, and gives its outputs and seconds."""
    coding, calls = Coding(network, inputs, outputs), PROBE_STEPS // min(steps, PROBE_STEPS)
    params = jax.vmap(coding.fresh)(jax.random.split(jax.random.key(0), PROBE_CANDIDATES))
    params["readout.weight"] += coding.genes["readout.weight"].scale
    x = jax.random.normal(jax.random.key(1), (rows, calls, min(steps, PROBE_STEPS), inputs))

    def run(backend: str) -> tuple[Any, float]:
        def one(params: Any, x: jax.Array) -> Any:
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


def agreement(a: Any, b: Any) -> float:
    """The share of equal values, in the worst of the outputs. Rounding moves a few spikes, so it can be under 1."""
    return min(jax.tree.leaves(jax.tree.map(lambda x, y: float(np.isclose(x, y, 1e-3, 1e-3).mean()), a, b)))


def against_pallas(network: Network, inputs: int, outputs: int, rows: int, steps: int) -> str | None:
    """Why the kernel should not be used on this device, if there is a reason."""
    run = probe(network, inputs, outputs, rows, steps)
    expected, reference_seconds = run("xla")
    try:
        got, seconds = run("pallas")
    except Exception as error:  # an old card or a JAX without Triton can fail in any way
        return f"its kernel does not compile here ({(str(error) or type(error).__name__).splitlines()[0][:200]})"
    if agreement(got, expected) < AGREEMENT:
        return "its kernel disagrees with the reference on this device"
    if seconds > reference_seconds:
        return f"its kernel takes {seconds / reference_seconds:.1f} times as long on these shapes"
    return None
