"""The memory that an export takes."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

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


def flash(path: Path, name: str) -> int | None:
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
