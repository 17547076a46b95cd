"""Turns `auto` into a back end, and refuses one that was asked for and cannot run."""

import functools
from collections.abc import Callable

import jax

from neuroevo import kernels
from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_choice, warn
from neuroevo.kernels.layer import Unsupported
from neuroevo.model.net import cells_of
from neuroevo.model.network import Network

# Tries a back end on a run's own work. It gives the name to run it under, or raises Unsupported.
Trial = Callable[[str], str]
_say = functools.cache(warn)  # each message once


def choose(name: str, network: Network, trial: Trial | None = None) -> str:
    """The back end to use. `auto` takes an accelerator's kernel only if there is a `trial`, and the kernel passes."""
    check_choice("back end", "pallas" if str(name).startswith("pallas:") else name, ("auto", *kernels.BACKENDS))
    devices.claim_cores()
    if name != "auto":
        _check_platform(name)
        return name
    if trial is None and is_ordered(network):
        return "xla"
    reasons = []
    for fast in kernels.FAST:
        try:
            backend = kernels.load(fast)
            if jax.default_backend() not in backend.PLATFORMS or (backend.NEEDS_TRIAL and trial is None):
                continue
            for each in cells_of(network):
                backend.check(each)
            return trial(fast) if trial and backend.NEEDS_TRIAL else fast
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
