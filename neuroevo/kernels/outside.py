"""Runs a trial at once, even where the caller is being traced."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leaves any enclosing `jit`, `grad`, `vmap` or `shard_map`, so that results are arrays and not tracers."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with (
        jax.core.eval_context(),
        jax.sharding.use_abstract_mesh(no_mesh),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield
