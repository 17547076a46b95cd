"""The pallas kernel's block shapes that are worth timing."""

from neuroevo.kernels import pallas


def backends(neurons: int, rows: int, recurrence: str = "full", *, episodes: bool = False) -> list[str]:
    """A back end's name for each shape that suits the present device. The first, "pallas", is the rule's own choice."""
    offered = pallas.candidates(neurons, rows, recurrence, episodes=episodes)
    return [f"pallas:{options}" if options else "pallas" for options in offered]
