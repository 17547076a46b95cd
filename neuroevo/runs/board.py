"""What a run shows in TensorBoard."""

from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.summary_pb2 import Summary

from neuroevo.experiment import Experiment
from neuroevo.policy import Policy
from neuroevo.scoring import Score


def scalars(line: Mapping[str, Any]) -> list[Any]:
    """For each generation, from its line of metrics.jsonl."""
    return [
        Summary.Value(tag=name, simple_value=x) for name, x in line.items() if x is not None and name != "generation"
    ]


def opening(config: Mapping[str, Any]) -> list[Any]:
    """Once, as a run begins."""
    return []


def champion(experiment: Experiment, policy: Policy, validation: Score) -> list[Any]:
    """Now and then during a run, and at its end."""
    return []


def closing(config: Mapping[str, Any], result: Mapping[str, Any]) -> list[Any]:
    """Once the champion is tested."""
    return [Summary.Value(tag="test_score", simple_value=result["test_score"])]
