"""What surrounds the exported network: its routines and tables, the header, the command, and the emulated board."""

import ctypes
import dataclasses
import re
import subprocess

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from c_helpers import BOARD_TOOLS, build, execute, need, need_multiply_add, random_policy
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo import cli
from neuroevo.cli import export
from neuroevo.data.recipe import Column, Recipe
from neuroevo.formats.c import source
from neuroevo.model import spaces
from neuroevo.model.decoding import Decoding

slow = pytest.mark.slow
TINY = ne.Policy(
    ne.Network(hidden=(2,), recurrence="none"), {"layer0.input": np.ones((3, 2)), "readout.weight": np.ones((2, 3))}
)

AGAINST_LIBM = """
#include <math.h>
#include <stdint.h>
#include <stdio.h>
%s
static uint32_t seed = 1;
static uint32_t next(void) { seed ^= seed << 13; seed ^= seed >> 17; return seed ^= seed << 5; }
/* Normal numbers of any size or of a usual one, often with few bits, so that ties occur. */
static float any(int wide)
{
    uint32_t exponent = wide ? 1 + next() %% 254 : 115 + next() %% 40;
    return from_bits((next() & 0x807fffffu & ~0u << next() %% 24) | exponent << 23);
}
static int differs(float a, float b) { return flushed(a) != flushed(b) && (a == a || b == b); }
int main(void)
{
    int wrong[5] = {0};
    for (int i = 0; i < 400000; i++) {
        float a = any(i %% 5 == 0), b = any(i %% 5 == 0), c = i %% 3 ? any(i %% 5 == 0) : flushed(-a * b);
        wrong[0] += differs(fused(a, b, c), fmaf(a, b, c));
        wrong[1] += differs(square_root(a), sqrtf(a));
        wrong[2] += differs(nearest(a), rintf(a));
        wrong[3] += differs(round_down(a), floorf(a));
        wrong[4] += differs(left_over(a, b), fmodf(a, b));
    }
    for (int k = 0; k < 5; k++) printf("%%d ", wrong[k]);
    return 0;
}
"""


def test_the_routines_round_as_the_c_library_does(tmp_path):
    (tmp_path / "check.c").write_text(AGAINST_LIBM % "\n".join(source.routines(AGAINST_LIBM)))
    assert execute(build(tmp_path, "check.c", "-lm", flags=["-fsanitize=undefined"])) == b"0 0 0 0 0 "


def test_tables_hold_their_values_in_the_fewest_bytes(tmp_path):
    rng = np.random.default_rng(0)
    halves = np.asarray(jnp.asarray(rng.normal(size=400), jnp.bfloat16), np.float32)
    cases = [(rng.integers(1 - 2 ** (bits - 1), 2 ** (bits - 1), 400), 50 * bits + (bits < 8)) for bits in range(2, 9)]
    cases += [(halves, 800), (np.float32(rng.integers(900, 904, 400)), 101), (np.full(400, np.float32(0.1)), 0)]
    cases += [(np.float32(rng.normal(size=400) * 10.0 ** rng.integers(-37, 37, 400)), 1600)]
    cases += [(np.resize(np.float32([1, np.inf]), 400), 1600), (np.resize([-(2**31), 7], 400), 1600)]
    stored = [source.table(f"table{k}", values) for k, (values, _) in enumerate(cases)]
    assert [table.size for table in stored] == [size for _, size in cases]

    reads = [f"x = (float)({table.at('i')}); fwrite(&x, 4, 1, stdout);" for table in stored]
    main = source.function("int main(void)", ["float x;", *source.loop("i", 400, reads), "return 0;"])
    code = source.paragraphs([*(table.lines for table in stored), main])
    (tmp_path / "read.c").write_text(
        "\n".join(
            [
                "#include <stdint.h>",
                "#include <stdio.h>",
                "#define ROM",
                "typedef int Index;",
                *source.routines(code),
                code,
            ]
        )
    )
    found = np.frombuffer(execute(build(tmp_path, "read.c")), np.float32).reshape(400, -1).T
    np.testing.assert_array_equal(found, np.float32([values for values, _ in cases]))


def test_a_sparse_matrix_is_stored_as_a_list(tmp_path):
    weights = np.zeros((3, 2000))
    weights[[0, 1, 1, 2], [7, 300, 1999, 0]] = 1, -2, 3, 7
    network = ne.Network(hidden=(2000,), recurrence="none", precision="int4")
    policy = ne.Policy(network, {"layer0.input": weights, "readout.weight": np.ones((2000, 1))})
    assert ne.to_c(policy, tmp_path / "net.c").constants == 4 + 4 * 2 + 4  # starts, targets and weights


@given(st.lists(st.text('aA1_ */?\\"\n\0é\u2028'), max_size=6))
def test_any_texts_give_distinct_names_and_harmless_literals(texts):
    texts = [*texts, *texts, "*/", "/*/", "??/"]
    words = source.identifiers(texts)
    assert len(set(words)) == len(texts) and all(re.fullmatch(r"\w+", word, re.ASCII) for word in words)
    for quoted in map(source.quoted, texts):
        assert re.fullmatch(r'"([ !#-\[\]-~]|\\[0-3][0-7][0-7])*"', quoted) and not re.search(r"\*/|/\*|\?\?", quoted)


def test_a_letter_with_an_accent_stays_in_its_name():
    assert source.identifiers(["SÄURE (G/L)", "CAFÉ", "CAFE"]) == ["SAURE_G_L", "CAFE", "CAFE_2"]


def test_the_header_names_inputs_and_classes_and_text_stays_text(tmp_path):
    labels = ('*/ #error "no" /*', "größe\n\\", "??/%s\t1")
    columns = (Column("speed (km/h)"), Column("a*/", ("x", "X")))
    policy = dataclasses.replace(TINY, decoding=Decoding(labels=labels, recipe=Recipe(columns=columns)))
    ne.to_c(policy, tmp_path / "my-net.c")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "my-net.h"\nint main(void) { const char *labels[] = MY_NET_LABELS;\n'
        'printf("%s|%s|%s|%d%d%d", labels[0], labels[1], labels[2],'
        "MY_NET_IN_SPEED_KM_H, MY_NET_IN_A_X, MY_NET_OUT_S_1);"
        "return 0; }\n"
    )
    assert execute(build(tmp_path, "my-net.c", "main.c", flags=[])).decode() == "|".join([*labels, "012"])


def _searching(p, state, current, dt):
    return {"v": jnp.linalg.eigvalsh(jnp.eye(2) * current)[0]}, current


@pytest.mark.parametrize(
    ("file", "changes", "options", "message"),
    [
        ("net.h", {}, {}, "must end in .c"),
        ("2 nets.c", {}, {}, "Use a letter"),
        ('a".c', {}, {}, "Use a letter"),
        ("absent/net.c", {}, {}, "does not exist"),
        ("mine.c", {}, {}, "neuroevo did not write"),
        ("net.c", {}, {"board": True}, "Pass self_test"),
        ("net.c", {}, {"self_test": np.zeros((4, 2))}, r"inputs \[steps, 3\]"),
        ("net.c", {}, {"self_test": []}, "no steps"),
        ("net.c", {"decoding": Decoding(spikes=False)}, {"spikes": True}, "evolved on numbers"),
        ("net.c", {"params": TINY.params | {"layer0.bias": np.nan}}, {}, "layer0.bias holds numbers that are not"),
    ],
)
def test_a_refusal_writes_nothing(file, changes, options, message, tmp_path):
    (tmp_path / "mine.h").write_text("int mine;")
    with pytest.raises(ne.UsageError, match=message):
        ne.to_c(dataclasses.replace(TINY, **changes), tmp_path / file, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.h", "int mine;")]


def test_a_neuron_that_cannot_become_c_is_refused_with_its_line(tmp_path):
    network = dataclasses.replace(TINY.network, neuron=ne.Neuron(_searching, state={"v": 0.0}))
    params = {name: TINY.params[name] for name in ("layer0.input", "readout.weight")}
    with pytest.raises(ne.UsageError, match=r"uses `eigh` \(test_c_files.py:\d+\)"):
        ne.to_c(ne.Policy(network, params), tmp_path / "net.c")


def on_the_board(folder):
    """Runs the two commands at the top of the board's file."""
    top = (folder / "net_board.c").read_text().replace("\\\n *", "")
    compiler, emulator = re.findall(r"^ \*     (\w.*)", top, re.MULTILINE)
    subprocess.run([*compiler.split(), "-Wall", "-Wextra", "-Werror"], cwd=folder, check=True)
    done = subprocess.run(emulator.split(), cwd=folder, input="", capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    network = ne.Network(hidden=(16,), precision="int4")
    ne.evolve("cartpole", network=network, generations=30, test_episodes=10, out=folder / "run", quiet=True)
    assert not cli.main(["export", str(folder / "run"), str(folder / "net.c"), "--board"])
    return folder


@slow
def test_exported_c_solves_gymnasiums_cartpole(cartpole):

    library = ctypes.CDLL(build(cartpole, "net.c", flags=["-O2", "-shared", "-fPIC"]))
    env, state, output, returns = gymnasium.make("CartPole-v1"), (ctypes.c_float * 100)(), (ctypes.c_float * 2)(), []
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        library.net_reset(state)
        total, done = 0, False
        while not done:
            observation, reward, fell, timed_out, _ = env.step(library.net_step(state, observation.ctypes, output))
            total, done = total + reward, fell or timed_out
        returns.append(total)
    assert np.mean(returns) >= 475


@slow
def test_a_cortex_m3_gives_the_same_outputs_and_notices_others(cartpole, tmp_path, capsys):
    need(*BOARD_TOOLS)
    need_multiply_add()
    status, said = on_the_board(cartpole)
    _, steps, state, stack, mean, most = map(int, re.findall(r"\d+", said))
    assert (status, said[:5]) == (0, "0 of ") and steps > 100

    size = ne.to_c(ne.load(cartpole / "run").policy, tmp_path / "net.c")
    with capsys.disabled():
        print(f"\ncartpole on a Cortex-M3: {size.flash} bytes of flash\n{said}")
    assert size.constants + 1000 < size.flash <= 4096
    assert size.state == state and size.stack / 2 < stack < size.stack + 300
    assert 16 * 4 * 20 < mean <= most < 50_000  # each of the input weights takes tens of instructions

    code = (cartpole / "net.c").read_text()
    (cartpole / "net.c").write_text(code.replace("tick < 2", "tick < 3"))
    status, said = on_the_board(cartpole)
    (cartpole / "net.c").write_text(code)
    assert status == 1 and not said.startswith("0 of")


@slow
def test_a_cortex_m3_gives_the_same_continuous_actions(tmp_path):
    need(*BOARD_TOOLS)
    need_multiply_add()
    actions = Decoding(actions=ne.Continuous(3, -2, 5))
    policy = random_policy(hidden=(12,), ticks=4, precision="int7", encoder="rate", decoding=actions)
    ne.to_c(policy, tmp_path / "net.c", self_test=np.random.default_rng(0).normal(size=(200, 5)), board=True)
    status, said = on_the_board(tmp_path)
    assert status == 0 and said.startswith("0 of 200 steps")


@slow
@pytest.mark.parametrize(("words", "message"), [("net.c --dt 1", "--dt is for"), ("net.nir --board", "--board is for")])
def test_a_flag_of_the_other_format_is_refused(words, message, capsys):
    assert cli.main(["export", "nowhere", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_header_says_which_values_the_discrete_inputs_and_choices_have(tmp_path):
    seen = gymnasium.spaces.Dict(gear=gymnasium.spaces.Discrete(2, start=-1), speed=gymnasium.spaces.Box(0, 1))
    chosen = gymnasium.spaces.MultiDiscrete([1, 2], start=[0, 4])
    decoding = Decoding.for_spaces(spaces.describe(seen, "observation"), spaces.describe(chosen, "action"))
    ne.to_c(dataclasses.replace(TINY, decoding=decoding), tmp_path / "net.c")
    header = (tmp_path / "net.h").read_text()
    assert 'NET_IN_GEAR 0 /* "gear": for the values -1 to 0 */' in header
    assert "output: 0 to 0, 4 to 5." in header


def test_short_episodes_follow_one_another_in_a_self_test():
    def reset(key):
        return 0, jax.random.uniform(key, (3,))

    task = ne.control(
        reset, lambda key, state, action: (state, jnp.zeros(3), 0.0, True), actions=ne.Discrete(3), steps=5
    )
    inputs = export._episodes(dataclasses.replace(TINY, decoding=task.decoding), task)
    assert np.unique(inputs, axis=0).shape == (100, 3)
