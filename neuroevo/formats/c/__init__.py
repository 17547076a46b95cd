"""A policy as C99 that needs no library and no allocation.

`encoder`, `network` and `decoder` each write their part of a step into a `Source`, and round as the `events` kernel
does. `expressions` turns neurons and other traced functions into C. `header` and `selftest` write the other files.
"""

import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, warn
from neuroevo.formats import files, policy_file
from neuroevo.formats.c import decoder, encoder, header, network, selftest
from neuroevo.formats.c.selftest import Recording
from neuroevo.formats.c.source import MARK, Source, packaged
from neuroevo.model.net import cells_of
from neuroevo.model.policy import Policy
from neuroevo.model.precision import is_integer
from neuroevo.model.trimming import trimmed

FRAMES = 1024  # bytes of stack, beside a step's arrays, that the board watches

COMPILER, SIZER = "arm-none-eabi-gcc", "arm-none-eabi-size"
FLAGS = ("-mcpu=cortex-m3", "-Os", "-ffreestanding", "-nostdlib")
PATIENCE = 60  # seconds for the compiler


class Footprint(NamedTuple):
    """What `ne.to_c` wrote, and its size in bytes."""

    files: tuple[Path, ...]
    flash: int | None  # on a Cortex-M3: code, constants and soft-float routines. None without arm-none-eabi-gcc
    constants: int  # weights and other tables, which are part of the flash
    state: int  # of RAM: the size of NAME_state
    stack: int  # of RAM: the arrays of a step, without the calls' own frames


def to_c(
    policy: Policy,
    path: str | Path,
    *,
    precision: str | None = None,
    self_test: Recording | None = None,
    board: bool = False,
    spikes: bool | None = None,
) -> Footprint:
    """Writes the policy as NAME.c and NAME.h: C99 that needs no library and no allocation.

    Args:
        policy: any policy. Spiking neurons that its output does not depend on are left out.
        path: NAME.c. The C names are `NAME_state`, `NAME_reset` and `NAME_step`.
        precision: round the weights to this, such as "int8". `policy.rounded(precision)` is the policy to score.
        self_test: an episode from `ne.rollout`, inputs `[steps, inputs]`, or a data task, for its whole test set.
            NAME_test.c replays it, and compares each step with the policy's.
        board: also write NAME_board.c and NAME_board.ld, which run the self-test on QEMU's Cortex-M3.
        spikes: whether the inputs are boolean, for a policy that does not know: one from a free-form `ne.Task`.

    Returns:
        The `files`, and in bytes the `flash` on a Cortex-M3 (None without arm-none-eabi-gcc), the `constants` within
        it, and the RAM for the `state` and for a step's arrays on the `stack`.
    """
    path = Path(path)
    name, stem = check_name(path), path.stem
    _check(policy)
    if board and self_test is None:
        raise UsageError("the board runs the self-test. Pass self_test=ne.rollout(policy, task) too.")

    policy = _with_kind_of_input(policy if precision is None else policy.rounded(precision), spikes)
    # A graded neuron that overflows reaches the output even through weights of zero, as NaN.
    only_spikes = policy.network.chip is not None or all(cell.binary for cell in cells_of(policy.network))
    small, source = trimmed(policy) if only_spikes else policy, Source(name)
    step = network.advance(source, small, small.net(backend="xla"), encoder.encode(source, small))
    decoded = decoder.decode(source, small, only_spikes)
    for signature, body in zip(header.signatures(name, policy), (source.reset(), step + decoded.lines), strict=True):
        source.function("", signature, body)
    contents = {
        path.name: source.text([f"{MARK}. {stem}.h says how to use it. */", f'#include "{stem}.h"']),
        f"{stem}.h": header.header(source, small, decoded),
    }
    if self_test is not None:
        contents[f"{stem}_test.c"] = selftest.program(source, stem, policy, selftest.expected(policy, self_test))
    if board:
        watched = (source.stack_bytes + FRAMES) // 4
        contents[f"{stem}_board.c"] = selftest.fill("board.c", name, stem, policy, watched=watched)
        contents[f"{stem}_board.ld"] = packaged("board.ld")

    paths = tuple(map(path.with_name, contents))
    for other in paths[1:]:
        _check_ours(other)
    for target in paths:
        files.write(target, contents[target.name])
    _warn_of_doubles(policy, paths[1])
    return Footprint(paths, _flash(path, name), source.constant_bytes, source.state_bytes, source.stack_bytes)


def check_name(path: Path) -> str:
    """What the C names begin with, for a file that can be written."""
    if path.suffix != ".c":
        raise UsageError(f"the file to write must end in .c, but is {path}.")
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", path.stem, re.ASCII) or path.stem.lower() in ("stdint", "stdio"):
        raise UsageError(
            f"the C functions are named after the file, and {path.stem!r} cannot serve. "
            "Use a letter and then letters, digits or underscores, as in policy.c."
        )
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist. Make it first.")
    return re.sub(r"[.-]", "_", path.stem)


def _check(policy: Policy) -> None:
    if not isinstance(policy, Policy):
        raise UsageError("pass a policy and then a path, as in (run.policy, 'policy.c').")
    for name, values in {**policy.params, "shift": policy.shift, "scale": policy.scale}.items():
        if np.isnan(values).any() or (np.ndim(values) == 2 and np.isinf(values).any()):
            raise UsageError(f"{name} holds numbers that are not finite. Export a policy from before that happened.")


def _with_kind_of_input(policy: Policy, spikes: bool | None) -> Policy:
    if policy.decoding.spikes is not None:
        if spikes not in (None, policy.decoding.spikes):
            kind = "booleans" if policy.decoding.spikes else "numbers"
            raise UsageError(f"this policy evolved on {kind}, and takes nothing else. Leave out `spikes`.")
        return policy
    # Other networks make the same of a boolean as of the number 0 or 1.
    it_matters = policy.network.encoder in ("rate", "latency") or is_integer(policy.network.precision)
    if spikes is None and it_matters and policy_file.scaled_for_spikes(policy):
        raise UsageError("this policy seems to have evolved on booleans. Pass spikes=True if so, or else spikes=False.")
    return replace(policy, decoding=replace(policy.decoding, spikes=bool(spikes)))


def _check_ours(path: Path) -> None:
    """The user named only NAME.c, and so has not agreed to lose another file."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not path.read_bytes().startswith(MARK.encode())):
        raise UsageError(f"the export would overwrite {path}, which neuroevo did not write. Choose another name.")


def _warn_of_doubles(policy: Policy, header: Path) -> None:
    if policy.decoding.origin is not None:
        warn(f"the inputs are too large for a float. Subtract the ORIGIN in {header} first.")
    if policy.decoding.needs_float64:
        warn(f"the targets are too large for a float. Apply the OFFSET and SPREAD in {header}.")


def _flash(path: Path, name: str) -> int | None:
    """Links the export alone for a Cortex-M3, with what it needs of libgcc."""
    if not (shutil.which(COMPILER) and shutil.which(SIZER)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        linked = str(Path(folder, "alone.elf"))
        link = [COMPILER, *FLAGS, f"-Wl,--entry={name}_step", str(path.absolute()), "-lgcc", "-o", linked]
        try:
            subprocess.run(link, check=True, capture_output=True, timeout=PATIENCE)
            sizes = subprocess.run([SIZER, linked], check=True, capture_output=True, text=True).stdout
        except (OSError, subprocess.SubprocessError):
            return None
    code, variables = sizes.splitlines()[1].split()[:2]
    return int(code) + int(variables)
