"""The emulator on small pieces of PTX, with answers worked out from what each instruction means."""

import numpy as np
import ptx
import pytest

THREAD = np.arange(64)


def run(body):
    """Two warps. `body` has its thread in t and the address of its own shared word in s, and leaves a result in r."""
    text = f""".shared .align 4 .b8 memory[];
    .entry test(.param .u64 test_param_0) {{
        .reg .b32 t, s, r, a; .reg .pred p; .reg .b64 out;
        mov.u32 t, %tid.x; shl.b32 s, t, 2; ld.param.u64 out, [test_param_0]; mad.wide.u32 out, t, 4, out;
        {body}
        st.global.b32 [out], r;
    }}"""
    result = np.zeros(64, np.int32)
    ptx.run(text, ptx.Launch((1, 1, 1), (64, 1, 1), 256), [result], [True])
    return result


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("div.s32 r, -7, 2;", -3),
        ("shr.s32 r, -8, 40;", -1),
        ("bfe.s32 r, 0xF00, 8, 4;", -1),
        ("bfi.b32 r, 0xFF, 0, 4, 4;", 0xF0),
        ("prmt.b32 r, 0x03028100, 0x07060504, 0x0497;", 0x0004FF07),
        ("lop3.b32 r, 0xC, 0xA, 0x1, 0xEA;", 0x9),  # (a & b) | c
        ("brev.b32 r, 0x60000000;", 6),
        ("clz.b32 r, 0x100;", 23),
        ("dp4a.s32.u32 r, 0x01FF0002, 0xFF020003, 10;", 10 + 255 - 2 + 6),
        ("cvt.rni.s32.f32 r, 2.5;", 2),
        ("cvt.rzi.s32.f32 r, 1.0e20;", 2**31 - 1),
        ("add.rm.f32 r, 1.0, -1.0e-10;", 0x3F7FFFFF),
        ("setp.ltu.f32 p, 0f7FC00000, 0.0; selp.b32 r, 1, 0, p;", 1),
        ("add.cc.u32 a, -1, 1; addc.u32 r, 2, 3;", 6),
        ("setp.lt.u32 p, t, 35; vote.sync.ballot.b32 r, p, -1;", np.where(THREAD < 32, -1, 7)),
        ("shfl.sync.up.b32 r, t, 2, 0, -1;", np.where(THREAD % 32 < 2, THREAD, THREAD - 2)),
        ("shfl.sync.idx.b32 r, t, 1, 0x181F, -1;", THREAD // 8 * 8 + 1),
        ("mov.b32 a, 1; { .reg .b32 a; mov.b32 a, 2; } mov.b32 r, a;", 1),
        (
            "mov.b32 r, 0; again: add.s32 r, r, 3; setp.lt.s32 p, r, t; @p bra again;",
            np.maximum(3, -(THREAD // -3) * 3),
        ),
        ("st.shared.b32 [s], t; bar.sync 0; xor.b32 s, s, 128; ld.shared.b32 r, [s];", THREAD ^ 32),
    ],
)
def test_an_answer(body, wanted):
    np.testing.assert_array_equal(run(body), wanted)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("st.shared.b32 [s], t; xor.b32 s, s, 128; ld.shared.b32 r, [s];", "another thread's write"),
        ("st.shared.b32 [s], t; bar.sync 0; ld.shared.b32 r, [memory]; st.shared.b32 [s], r;", "another warp's read"),
        ("st.shared.b32 [memory], t;", "different values"),
        ("ld.shared.b32 r, [s];", "nothing has written"),
        ("st.shared.b32 [s+4], t;", "outside shared memory"),
        ("ld.global.b32 r, [out+4];", "outside parameter 0"),
        ("ld.global.b32 r, [out+2];", "misaligned"),
        ("setp.lt.u32 p, t, 32; @p bra skip; bar.sync 0; skip:", "only some"),
        ("setp.lt.u32 p, t, 5; @p vote.sync.ballot.b32 r, p, -1;", "only some"),
    ],
)
def test_a_fault(body, fault):
    with pytest.raises(ptx.Fault, match=fault):
        run(body)


def test_an_unknown_instruction_is_not_passed_over():
    with pytest.raises(NotImplementedError, match=r"add\.sat"):
        run("add.sat.s32 r, t, t;")
