"""A delayed-cue task, and the example of a free-form fitness function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import neuroevo as ne

CUE_STEPS = ANSWER_STEPS = 5
CHANNELS_A_CUE = 4


def recall(*, delay: int = 100, cues: int = 2, batch: int = 32, noise: float = 0.01) -> ne.Task:
    """See a cue, wait through noise, and name the cue when asked. It needs memory.

    Args:
        delay: steps between the cue and the question.
        cues: how many cues there are.
        batch: trials for each candidate in a generation.
        noise: the chance of a stray spike, in each channel and step.
    """
    if delay < 0 or cues < 2 or batch < 1 or not 0 <= noise <= 1:
        raise ne.UsageError("recall needs delay >= 0, cues >= 2, batch >= 1 and noise from 0 to 1.")
    steps, inputs = CUE_STEPS + delay + ANSWER_STEPS, (cues + 1) * CHANNELS_A_CUE

    def trial(net: Any, key: Array) -> tuple[Array, Array, Any]:
        cue_key, spike_key = jax.random.split(key)
        cue = jax.random.randint(cue_key, (), 0, cues)
        time, group = jnp.arange(steps)[:, None], jnp.arange(inputs) // CHANNELS_A_CUE
        shown = ((time < CUE_STEPS) & (group == cue)) | ((time >= steps - ANSWER_STEPS) & (group == cues))
        output = net(jax.random.bernoulli(spike_key, jnp.where(shown, 0.7, noise)))
        logits = output.readout[-ANSWER_STEPS:].mean(0)
        return jax.nn.log_softmax(logits)[cue], jnp.argmax(logits) == cue, output.activity

    def fitness(net: Any, key: Array) -> tuple[Array, dict[str, Any]]:
        likelihood, correct, activity = jax.vmap(trial, (None, 0))(net, jax.random.split(key, batch))
        # `activity` gives the toolkit firing rates and input statistics.
        return likelihood.mean(), {"accuracy": correct.mean(), "activity": activity}

    def score(net: Any, key: Array) -> tuple[Array, dict[str, Any]]:
        _, correct, activity = trial(net, key)
        return correct, {"activity": activity}

    network = {"neuron": "alif", "ticks": 1, "tau": 40.0, "tau_spread": 3.0, "adaptation": 0.3, "gain": 2.0}
    network |= {"readout_gain": 3.0, "evolve": ("weights", "bias", "tau", "tau_adapt")}
    defaults = {"network": network, "strategy": {"weight_decay": 0.005}, "generations": 500}
    answers = [f"cue {cue}" for cue in range(cues)]
    channels = [f"{group}, channel {i}" for group in (*answers, "question") for i in range(CHANNELS_A_CUE)]
    return ne.Task(
        fitness, inputs=inputs, outputs=cues, score=score, defaults=defaults, input_names=channels, output_names=answers
    )
