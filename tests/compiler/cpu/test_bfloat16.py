"""Matmuls in bfloat16. A processor without the two instructions runs the same code, with those emulated."""

import re

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import anymlp
from anymlp.compiler.cpu import bfloat16, codegen, executable, jit
from anymlp.compiler.cpu.target import Target, host
from anymlp.compiler.plan import make_plan
from tests.compiler.support import assembly, compiled, record
from tests.support import assert_step_rounds_to_bf16, parameters, to_bf16

ZEN_4 = Target("x86_64-unknown-linux-gnu", "x86-64", "+avx,+avx2,+avx512f,+avx512bw,+avx512vl,+avx512bf16")


def each(number):
    return f"<{', '.join([f'i32 {number}'] * 16)}>"


def half(name, pairs, op, number):
    bits = f"%{name}0 = {op} <16 x i32> %{pairs}, {each(number)}"
    return f"{bits}\n%{name} = bitcast <16 x i32> %{name}0 to <16 x float>"


# As Intel's manual defines VCVTNEPS2BF16 and VDPBF16PS, for normal numbers.
EMULATION = f"""
define internal <16 x i16> @emulated.round(<16 x float> %x) #0 {{
%bits = bitcast <16 x float> %x to <16 x i32>
%kept = lshr <16 x i32> %bits, {each(16)}
%odd = and <16 x i32> %kept, {each(1)}
%bias = add <16 x i32> %odd, {each(0x7FFF)}
%sum = add <16 x i32> %bits, %bias
%high = lshr <16 x i32> %sum, {each(16)}
%rounded = trunc <16 x i32> %high to <16 x i16>
ret <16 x i16> %rounded
}}
define internal <16 x float> @emulated.dot(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) #0 {{
{half("ah", "a", "and", -65536)}
{half("bh", "b", "and", -65536)}
{half("al", "a", "shl", 16)}
{half("bl", "b", "shl", 16)}
%high = fmul <16 x float> %ah, %bh
%low = fmul <16 x float> %al, %bl
%first = fadd <16 x float> %sums, %high
%both = fadd <16 x float> %first, %low
ret <16 x float> %both
}}
"""


@pytest.fixture
def with_bfloat16(monkeypatch):
    """While it lasts, code is generated as for a processor with fast bfloat16, and runs on this one."""
    if host().has_fast_bfloat16:
        return
    link = jit._link

    def emulated(text, target, owned):
        text = re.sub(r"declare .*@llvm\.x86\.avx512bf16.*", "", text)
        text = text.replace(bfloat16.ROUND, "emulated.round").replace(bfloat16.DOT, "emulated.dot")
        return link(text + EMULATION, host(), owned)

    monkeypatch.setattr(jit, "host", lambda: host()._replace(features=ZEN_4.features))
    monkeypatch.setattr(jit, "_link", emulated)


def matmul(turned):
    return lambda xp, a, b: (a.mT if turned[0] else a) @ (b.mT if turned[1] else b)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shape=st.tuples(*[st.integers(64, 170)] * 3), turned=st.tuples(st.booleans(), st.booleans()))
@example((70, 2051, 65), (False, True))
@example((67, 1027, 300), (True, False))
def test_a_matmul_sums_its_rounded_operands(with_bfloat16, shape, turned):
    """Each operand rounds to a whole number, so that any order of the sum gives the same bits."""
    random = np.random.default_rng(0)
    whole = [random.integers(-9, 10, size).astype("f") for size in (shape[:2], shape[1:])]
    left, right = (x * random.uniform(0.999, 1.001, x.shape).astype("f") for x in whole)
    stored = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((left, right), turned, strict=True)]
    assert_array_equal(compiled(matmul(turned), *stored, precision="bf16"), whole[0] @ whole[1])


@pytest.mark.parametrize(
    ("sizes", "batch_size", "rows", "members"),
    [([70, 96, 65], 128, 101, None), ([64, 64, 64], 4096, 3001, None), ([64, 80, 64], 64, 33, 2)],
    ids=["short batch", "partial sums", "members"],
)
def test_a_step_rounds_the_operands_of_its_matmuls_alone(with_bfloat16, sizes, batch_size, rows, members):
    assert_step_rounds_to_bf16(sizes, rows, batch_size, members=members)


def test_the_number_of_cores_changes_no_bit(with_bfloat16, monkeypatch):
    X = np.random.default_rng(0).standard_normal((150, 520), np.float32)

    def outcome(cores):
        monkeypatch.setattr(executable, "core_count", lambda: cores)
        net = anymlp.MLP([520, 260, 64], bf16=True, seed=0)
        net.fit(X, X[:, :64], epochs=1, batch_size=75, engine="compiled")
        return np.concatenate([parameters(net), net.predict(X).ravel()])

    assert_array_equal(outcome(1), outcome(7))


def dots(target, rows=64, precision="bf16", dtype="float32"):
    arrays = np.zeros((rows, 512), dtype), np.zeros((512, 512), dtype)
    plan = make_plan(record(matmul((False, False)), *arrays, precision=precision))
    return assembly(codegen.generate(plan, target, cores=1).text, target).count("vdpbf16ps")


def test_only_a_large_matmul_that_allows_it_rounds_and_only_where_that_is_quicker():
    with_amx = ZEN_4._replace(features=ZEN_4.features + ",+amx-bf16")
    assert dots(ZEN_4) >= 16
    assert not dots(ZEN_4._replace(features="+avx,+avx2,+avx512f")) + dots(with_amx)
    assert not dots(ZEN_4, rows=16) + dots(ZEN_4, precision="tf32") + dots(ZEN_4, dtype="float64")


def test_the_reference_rounds_to_the_nearest_even():
    assert to_bf16(np.float32([257, 259, 257.5, -1 - 2**-9])).tolist() == [256, 260, 258, -1]
