"""Compiles exported C, and runs it beside the policy."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest

import neuroevo as ne
from neuroevo.kernels.events.code import machine
from neuroevo.model import parameters
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import max_delays

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wdouble-promotion", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
BOARD_TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")
AVR_TOOLS = ("avr-gcc", "simavr", "unshare", "timeout")

# Runs the self-test, writes to the serial port, and sleeps without interrupts, which ends simavr.
AVR_MAIN = """
#include <avr/interrupt.h>
#include <avr/sleep.h>
#include "net_test.c"
int main(void)
{
    const char *verdict = net_self_test(net_step) ? "differs\\n" : "agrees\\n";
    UCSR0B = 1 << TXEN0;
    for (; *verdict; UDR0 = *verdict++) loop_until_bit_is_set(UCSR0A, UDRE0);
    cli();
    sleep_mode();
    return 0;
}
"""

# Reads steps from its input, and answers each with the outputs and the result.
DRIVER = """
#include <stdio.h>
#include "net.h"
int main(void)
{
    net_state state;
    float input[NET_INPUTS], output[NET_OUTPUTS + 1];
    net_reset(&state);
    while (fread(input, sizeof input, 1, stdin)) {
        output[NET_OUTPUTS] = (float)net_step(&state, input, output);
        fwrite(output, sizeof output, 1, stdout);
    }
    return 0;
}
"""


def need(*tools):
    """Skips a test without its programs. CI installs them, and there it fails."""
    for tool in tools:
        if not shutil.which(tool):
            (pytest.fail if os.environ.get("NEUROEVO_NEED_TOOLS") else pytest.skip)(f"{tool} is not installed")


def need_multiply_add():
    if platform.machine() == "x86_64" and "+fma" not in machine().features.split(","):
        pytest.skip("without a fused multiply-add, this processor rounds the policy otherwise")


def build(folder, *files, flags=SANITIZED):
    need("gcc")
    done = subprocess.run(["gcc", *STRICT, *flags, *files, "-o", "program"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "program"


def execute(program, given=b""):
    quiet = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # nothing is allocated, and the check needs ptrace
    done = subprocess.run([program], input=given, capture_output=True, env=quiet, timeout=60)
    assert (done.returncode, done.stderr) == (0, b""), done.stdout[-200:]
    return done.stdout


def run_c(folder, x, flags=SANITIZED):
    """The outputs `[T, O]` and results `[T]` of the net.c in this folder."""
    (folder / "driver.c").write_text(DRIVER)
    answers = execute(build(folder, "net.c", "driver.c", flags=flags), np.asarray(x, np.float32).tobytes())
    rows = np.frombuffer(answers, np.float32).reshape(len(x), -1)
    return rows[:, :-1], rows[:, -1].astype(int)


def run_on_avr(folder, processor):
    """Whether the self-test in this folder passes where an int has 16 bits."""
    need(*AVR_TOOLS)
    (folder / "avr.c").write_text(AVR_MAIN)
    flags = [f"-mmcu={processor}", "-Os", "-std=gnu11", "-Wall", "-Wextra", "-Werror", "-DNET_NO_MAIN"]
    subprocess.run(["avr-gcc", *flags, "net.c", "avr.c", "-o", "net.elf"], cwd=folder, check=True)
    # After a crash simavr listens for a debugger, so it gets no network and a time limit.
    emulator = ["unshare", "-rn", "timeout", "120", "simavr", "-m", processor, "-f", "16000000", "net.elf"]
    done = subprocess.run(emulator, cwd=folder, capture_output=True, text=True, errors="replace")
    said = done.stdout + done.stderr
    assert done.returncode == 0 and ("agrees" in said or "differs" in said), said
    return "agrees" in said


def run_policy(policy, x):
    state, answers = policy.reset(), []
    for row in x:
        state, answer = policy.step(state, row)
        answers.append(np.asarray(answer))
    assert all(counts.any() for counts in state.activity.counts), "a silent layer would show nothing"
    return np.array(answers)


def random_policy(inputs=5, outputs=3, *, kept=1.0, seed=0, decoding=None, **settings):
    """A lively network, each of whose neurons has its own parameters. `kept` is the share of synapses."""
    network, rng = ne.Network(**settings), np.random.default_rng(seed)
    params = {}
    for name, row in parameters.table(network, inputs, outputs).items():
        noise = rng.normal(size=row.shape)
        if row.map is parameters.Map.BOUNDED:  # more would overflow
            params[name] = 0.9 * np.tanh(row.scale * noise)
        elif row.role is parameters.Role.WEIGHT:
            params[name] = row.scale * noise * (rng.random(row.shape) < kept) / np.sqrt(kept)
        elif row.role is parameters.Role.DELAY:
            params[name] = rng.integers(
                0, max_delays(network)[0 if row.part == "input_delay" else row.layer + 1] + 1, row.shape
            )
        elif row.role is parameters.Role.BIAS:
            params[name] = row.scale * (noise + 1)
        else:
            params[name] = row.default * np.exp(0.3 * noise) + 0.1 * noise * (row.role is parameters.Role.OFFSET)
    decoding = decoding or Decoding()
    if decoding.spikes:
        return ne.Policy(network, params, scale=1.9, decoding=decoding)
    return ne.Policy(
        network, params, shift=rng.normal(size=inputs), scale=rng.uniform(0.5, 2, inputs), decoding=decoding
    )


def random_inputs(policy, steps=300):
    rng = np.random.default_rng(1)
    if policy.decoding.spikes:
        return rng.random((steps, policy.inputs)) < 0.3
    x = (policy.shift + rng.normal(size=(steps, policy.inputs))).astype(np.float32)
    x[5:8, 0] = np.nan, np.inf, policy.shift[0]
    return x
