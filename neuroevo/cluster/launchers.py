"""What `srun` and `mpirun` tell a process about its peers, through environment variables."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

Environment = Mapping[str, str]
SPECIAL_STEPS = 0xFFFFFFF0  # SLURM's numbers from here on are of the batch script, `salloc`'s shell and the like


class Membership(NamedTuple):
    """One process's place among several."""

    coordinator: str  # "" if a launcher names none
    processes: int
    rank: int
    gpu: int | None = None  # the one to use, where several processes see the same ones
    one_host: bool | None = None  # whether all run on this host; only a launcher can tell
    launcher: str | None = None  # the command that is said to have started them all

    @property
    def host(self) -> str:
        """The coordinator's name or address."""
        return self.coordinator.rpartition(":")[0].strip("[]")


class ArrayTask(NamedTuple):
    """One of the tasks of a SLURM job array."""

    position: int  # from 0
    tasks: int


# The names of a process's size, rank, local size and local rank.
MPI_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")],
    [f"MV2_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")],
    ["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"],  # MPICH and Intel MPI
)


def detect(environment: Environment) -> Membership | None:
    """What the launcher says, if one started this process."""
    slurm, mpi = _slurm(environment), _mpi(environment)
    if slurm is None or mpi is None:
        return slurm or mpi
    # srun can set MPI's variables, and then they agree. If not, SLURM's describe the daemons that mpirun started.
    return slurm if (slurm.processes, slurm.rank) == (mpi.processes, mpi.rank) else mpi


def array_task(environment: Environment) -> ArrayTask:
    """This process's. Outside an array it is the only task. Where they are numbered unevenly, two may share a place."""
    own, count, first, step = (
        _number(environment, f"SLURM_ARRAY_TASK_{name}") for name in ("ID", "COUNT", "MIN", "STEP")
    )
    if own is None or not count:
        return ArrayTask(0, 1)
    return ArrayTask((own - (first or 0)) // (step or 1) % count, count)


def _number(environment: Environment, name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isdecimal() else None


def _slurm(environment: Environment) -> Membership | None:
    """Only `srun` sets the step's variables. A batch script's own process has peers in SLURM_NTASKS that never come."""
    names = "STEP_NUM_TASKS", "PROCID", "JOB_ID", "STEP_ID", "LOCALID", "STEP_NUM_NODES"
    tasks, rank, job, step, local_rank, hosts = (_number(environment, f"SLURM_{name}") for name in names)
    nodes = environment.get("SLURM_STEP_NODELIST")
    if tasks is None or rank is None or job is None or not nodes:
        return None
    if (step or 0) >= SPECIAL_STEPS or (rank == 0 and _is_in_a_shell(environment)):
        return None
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[07-09,12],other gives node07
    port = 61000 + (64 * job + (step or 0)) % 4500  # above Linux's ephemeral ports, and another for each step

    share_hosts = hosts is not None and tasks > hosts
    see_several_gpus = "," in environment.get("CUDA_VISIBLE_DEVICES", "")
    share_gpus = share_hosts and see_several_gpus and "SLURM_GPUS_PER_TASK" not in environment
    one_host = first_node == nodes if hosts is None else hosts == 1
    return Membership(f"{first_node}:{port}", tasks, rank, (local_rank or 0) if share_gpus else None, one_host, "srun")


def _is_in_a_shell(environment: Environment) -> bool:
    """Whether the command was typed into the shell of `srun --pty`, so that the step's other tasks do not run it.

    A step that is started from that shell inherits the variable. But its first task is this process, or a script that
    reads from no terminal.
    """
    if not any(name.startswith("SLURM_PTY_") for name in environment):
        return False
    task = _number(environment, "SLURM_TASK_PID")
    try:
        return task != os.getpid() and os.readlink(f"/proc/{task}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    except OSError:
        return True


def _mpi(environment: Environment) -> Membership | None:
    """MPI names no address that rank 0 could listen on, so the user must."""
    for variables in MPI_VARIABLES:
        size, rank, local_size, local_rank = (_number(environment, name) for name in variables)
        if size is None or rank is None:
            continue
        if local_size is None:
            return Membership("", size, rank, launcher="mpirun")
        gpus = environment.get("CUDA_VISIBLE_DEVICES")  # without it, a process sees all of its host's
        share_gpus = local_size > 1 and (gpus is None or "," in gpus)
        return Membership("", size, rank, local_rank if share_gpus else None, local_size == size, "mpirun")
    return None
