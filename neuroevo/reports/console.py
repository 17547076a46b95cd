"""What a run prints."""

import contextlib
import shlex
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 5.0
PATIENCE = 10  # generations of a sick population before a warning


def number(value: float | None, spread: float | None = None) -> str:
    return "none" if value is None else f"{value:.5g}" + ("" if spread is None else f" +- {spread:.2g}")


def quoted(path: Path) -> str:
    """A path to paste into a shell."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


class Progress(contextlib.AbstractContextManager["Progress"]):
    """A bar on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, first: int, total: int, quiet: bool) -> None:
        self.first, self.total, self.quiet = first, total, quiet
        self.began, self.shown, self.validation = time.monotonic(), -LINE_SECONDS, ""
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
        self.bar = tqdm(total=total, initial=first, bar_format=layout, disable=quiet or not sys.stderr.isatty())

    def update(self, line: Mapping[str, Any]) -> None:
        generation, elapsed = line["generation"], time.monotonic() - self.began
        if "validation_score" in line:
            self.validation = f"  validation {number(line['validation_score'])}"
        speed = (generation - self.first) / max(elapsed, 1e-9)
        left = tqdm.format_interval((self.total - generation) / speed)
        text = f"fitness {number(line['fitness_mean'])}{self.validation}  {speed:.3g} gen/s  {left} left"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update()
        elif not self.quiet and (elapsed - self.shown >= LINE_SECONDS or generation == self.total):
            self.shown = elapsed
            print(f"generation {generation}/{self.total}  {text}", flush=True)

    def __exit__(self, *_: object) -> None:
        self.bar.close()


class Health:
    """Warns once of each thing that keeps a population from learning."""

    def __init__(self) -> None:
        self.streaks: dict[str, int] = {}
        self.has_differed = False

    def watch(self, line: Mapping[str, Any], tied: bool) -> None:
        rate, failed = line["firing_rate"], line["fitness_mean"] is None
        self.has_differed |= not tied and not failed  # a solved task ties too, and that is no illness
        silent = rate is not None and rate < 1e-5  # mutations still raise a stray spike in a silenced network
        symptoms = {
            "almost no neuron fires. Raise --network.gain, or lower --network.threshold or any --spike-cost": silent,
            "nearly every neuron fires at every tick. Lower --network.gain": (rate or 0) > 0.95,
            "no candidate has a finite fitness. Look for NaN in the task, or an overflow in the network": failed,
            "all candidates are tied, so there is nothing to select. Raise --strategy.sigma or --network.gain, or "
            "make the reward depend more smoothly on the network": tied and not silent and not self.has_differed,
        }
        for message, present in symptoms.items():
            streak = self.streaks.get(message, 0)
            self.streaks[message] = streak + 1 if present or streak >= PATIENCE else 0
            if self.streaks[message] == PATIENCE:
                warnings.warn(f"for {PATIENCE} generations, {message}.", stacklevel=1)


def summary(folder: Path, result: Mapping[str, Any]) -> str:
    early = {"minutes": " (out of time)", "target": " (target reached)"}.get(result["stopped"], "")
    return (
        f"test score {number(result['test_score'], result['test_stderr'])}, "
        f"firing rate {number(result['test_firing_rate'])}\n"
        f"{result['generations']} generations{early} in {result['seconds']:.1f} s on {result['backend']}; "
        f"the champion is from generation {result['champion_generation']}\n"
        f"saved in {folder}. To see its curves: tensorboard --logdir {quoted(folder)}"
    )
