"""Leaves what a caller has entered: its mesh, or all of its transformations."""

import contextlib
from collections.abc import Iterator

import jax


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """A jaxpr remembers the mesh that it was traced under. One that is traced in here serves under any."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leaves any enclosing `jit`, `grad`, `vmap` or `shard_map`, so that results are arrays and not tracers."""
    with jax.core.eval_context(), without_mesh(), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield
