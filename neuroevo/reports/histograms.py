"""The parameters of a policy as TensorBoard's histograms."""

from collections.abc import Iterable

import numpy as np
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from neuroevo.model.parameters import Parameter, Role
from neuroevo.model.policy import Policy

GROUPS = {Role.WEIGHT: "weights", Role.BIAS: "weights", Role.TIME_CONSTANT: "time_constants"}  # or else "neurons"
BINS, SAMPLES = 30, 2**17
AT_EACH_PACE = 8  # histograms, before the gaps between them double


def are_due(validation: int) -> bool:
    """After the first 16 validations ever fewer get histograms, so a run of any length has a few dozen."""
    return validation % 2 ** (validation // (2 * AT_EACH_PACE)).bit_length() == 0


def of_policy(policy: Policy, parameters: Iterable[Parameter]) -> list[Summary.Value]:
    found = [(parameter, _histogram(policy.params[parameter.name])) for parameter in parameters]
    return [
        Summary.Value(tag=f"{GROUPS.get(parameter.role, 'neurons')}/{parameter.name}", histo=histogram)
        for parameter, histogram in found
        if histogram is not None
    ]


def _histogram(array: np.ndarray) -> HistogramProto | None:
    x = array.ravel()
    x = (x[np.random.default_rng(0).integers(x.size, size=SAMPLES)] if x.size > SAMPLES else x).astype(float)
    x = x[np.isfinite(x) & ((x != 0) | (array.ndim == 1) | ~x.any())]  # a zero in a matrix is an absent synapse
    if not x.size:
        return None
    margin = 0.0 if np.ptp(x) else 0.01 * (abs(x[0]) or 1)
    counts, edges = np.histogram(x, BINS, (x.min() - margin, x.max() + margin))
    return HistogramProto(
        min=edges[0], max=edges[-1], num=x.size, sum=x.sum(), sum_squares=x @ x, bucket_limit=edges[1:], bucket=counts
    )
