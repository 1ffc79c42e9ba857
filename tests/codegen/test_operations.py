"""Every operation on every dtype, compiled and run on edge values, against NumPy."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from polysched.codegen.c.constants import literal, loaded, memory_type, stored, value_type
from polysched.codegen.c.float_operations import Dialect
from polysched.codegen.c.operations import spell
from polysched.codegen.c.precedence import Code
from polysched.errors import InternalError
from polysched.model.dtypes import (
    BFLOAT16,
    BOOL,
    BY_NAME,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    is_float,
)
from polysched.model.expressions import OPERATIONS, UFUNCS, Apply, Constant, Element, Expression, constant, postorder
from tests.support.toolchains import call, on_host, with_nvrtc
from tests.support.values import INEXACT, REAL_DTYPES, edge_values, mismatches

DTYPES = list(REAL_DTYPES.values())
FLOATS = [dtype for dtype in DTYPES if is_float(dtype)]
UINT64 = BY_NAME["u64"]
# Complex operations are taken apart before they are spelled. tests/whole_programs/test_complex.py has them.
OF_COMPLEX = {"complex", "real", "imag", "scalar_multiply"}


@dataclass
class Case:
    root: Expression
    inputs: tuple
    expected: np.ndarray
    exact: bool = True
    signed_zeros: bool = True


def operand(dtype, position=0):
    return Element(dtype, "abc"[position], ())


def apply(operation, *operands, dtype=None):
    return Apply(dtype or operands[0].dtype, operation, operands)


CUDA, HOST, FASTMATH = Dialect(), Dialect(is_cuda=False), Dialect(fastmath=True)


def code_of(root, dialect=CUDA):
    codes = {}
    for node in postorder([root]):
        if isinstance(node, Element):
            codes[node] = loaded(node.dtype, Code.atom(f"{node.array}[i]"))
        else:
            codes[node] = (
                literal(node) if isinstance(node, Constant) else spell(node, [codes[n] for n in node.operands], dialect)
            )
    return codes[root]


def source_of(cases, dialect=CUDA):
    lines = [
        "template <class A, class B> constexpr bool same = false;",
        "template <class A> constexpr bool same<A, A> = true;",
    ]
    for number, case in enumerate(cases):
        dtype, code = case.root.dtype, code_of(case.root, dialect)
        inputs = "".join(f"const {memory_type(x.dtype)}* {name}, " for name, x in zip("abc", case.inputs, strict=False))
        lines += [
            f'extern "C" __global__ void case{number}({inputs}{memory_type(dtype)}* out, int n) {{',
            f"  for (int i = 0; i < n; ++i) out[i] = {stored(dtype, code)};",
            f"  int i = 0; auto typed = [&] {{ return {code}; }};",
            f"  static_assert(same<decltype(typed()), {value_type(dtype)}>);",
            "}",
        ]
    return "\n".join(lines)


def grid(*dtypes):
    return tuple(np.ascontiguousarray(x.ravel()) for x in np.meshgrid(*map(edge_values, dtypes)))


def applied(operation, inputs, expected, **options):
    operands = (operand(x.dtype, position) for position, x in enumerate(inputs))
    return Case(apply(operation, *operands, dtype=expected.dtype), inputs, expected, **options)


def loops_of(ufunc):
    candidates = [(dtype,) * ufunc.nin for dtype in DTYPES]
    if ufunc.nin == 2:
        candidates += [(INT64, UINT64), (UINT64, INT64), *itertools.product(FLOATS, (INT32, INT64))]
    for dtypes in candidates:
        try:
            if ufunc.resolve_dtypes((*dtypes, None))[:-1] == dtypes:
                yield dtypes
        except TypeError:
            continue


def ufunc_cases():
    for name in sorted(UFUNCS):
        ufunc = getattr(np, name)
        for dtypes in loops_of(ufunc):
            inputs = grid(*dtypes)
            if name == "power" and not is_float(dtypes[0]):
                inputs = tuple(x[inputs[1] >= 0] for x in inputs)
            if name == "reciprocal" and not is_float(dtypes[0]):  # NumPy casts infinity, which depends on the machine.
                inputs = (inputs[0][inputs[0] != 0],)
            # NumPy's own choice between two zeros varies with the dtype and the machine.
            either_zero = name in ("maximum", "minimum", "fmax", "fmin") or (name, dtypes[0]) in (
                ("sign", BFLOAT16),
                ("nextafter", FLOAT16),
            )
            yield applied(name, inputs, ufunc(*inputs), exact=name not in INEXACT, signed_zeros=not either_zero)


def other_cases():
    for dtype in DTYPES:
        inputs = grid(BOOL, dtype, dtype)
        yield applied("where", inputs, np.where(*inputs))
        x = edge_values(dtype)
        bits = np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
        yield applied("view", (x,), x.view(bits))
        yield applied("view", (x.view(bits),), x)
    x = np.float32([-np.inf, -200, -2.5, -0.0, 1e-9, 1, np.inf, np.nan])
    yield applied("rough_exp", (x,), np.exp(x), exact=False)
    for dtype in FLOATS:
        x = edge_values(dtype)
        for name in "erf", "erfc":
            yield applied(name, (x,), np.array([getattr(math, name)(n) for n in x]).astype(dtype), exact=False)
        yield applied("modf_fraction", (x,), np.modf(x)[0])
        yield applied("frexp_mantissa", (x,), np.frexp(x)[0])
        yield applied("frexp_exponent", (x,), np.where(np.isfinite(x), np.frexp(x)[1], 0))
        for exponent in *range(-5, 10), 0.5, -0.5, 1.5, -1.5, 1.25:
            wide = x.astype(FLOAT64)
            expected = (np.sqrt(wide) if exponent == 0.5 else np.power(wide, np.full_like(wide, exponent))).astype(
                dtype
            )
            yield Case(apply("power", operand(dtype), constant(exponent, dtype)), (x,), expected, exact=False)


def cast_cases():
    for source, target in itertools.product(DTYPES, DTYPES):
        x = edge_values(source)
        if is_float(source) and target.kind in "iu":
            # Past these, NumPy warns and its value depends on the machine.
            limits = np.iinfo(INT32 if target.itemsize < 4 and source != BFLOAT16 else target)
            x = np.append(x, np.array([2.0**31, -(2.0**31), 3e9, 2.0**63, -(2.0**63), 1e19]).astype(source))
            x = x[[math.isfinite(n) and limits.min <= int(n) <= limits.max for n in x.astype(FLOAT64).tolist()]]
        yield applied("cast", (x,), x.astype(target))


def rounding_cases():
    """Every half, and the values at and on either side of the midpoint of each two."""
    for half in HALVES:
        every = np.arange(2**16, dtype=np.uint16).view(half)
        yield applied("cast", (every,), every.astype(FLOAT32))
        finite = every[: np.array(np.inf, half).view(np.uint16) + 1]
        low, high = finite[:-1], finite[1:]
        middle = low.astype(FLOAT64) + np.append(steps := np.diff(low.astype(FLOAT64)), steps[-1]) / 2
        even = np.where(low.view(np.uint16) % 2, high, low)
        for source in FLOAT32, FLOAT64:
            at = middle.astype(source)
            x = np.concatenate([np.nextafter(at, 0), at, np.nextafter(at, np.inf)])
            expected = np.concatenate([low, even, high])
            yield applied("cast", (np.append(x, -x),), np.append(expected, -expected))
            there_and_back = apply("cast", apply("cast", operand(source), dtype=half), dtype=FLOAT32)
            yield Case(there_and_back, (np.append(x, -x),), np.append(expected, -expected).astype(FLOAT32))
        for source in INT32, BY_NAME["u32"], INT64, UINT64:
            fits = (middle >= 2**12) & (middle < np.iinfo(source).max)
            at = middle[fits].astype(source)
            x, expected = np.concatenate([at - 1, at, at + 1]), np.concatenate([low[fits], even[fits], high[fits]])
            if source.kind == "i":
                x, expected = np.append(x, -x), np.append(expected, -expected)
            yield applied("cast", (x,), expected)


def literal_cases():
    for dtype in DTYPES:
        x = edge_values(dtype)
        chosen = np.append(x[:: len(x) // 3 or 1], x[-1:])
        if is_float(dtype):
            chosen = np.append(x[[1, 2, 6, 14, -6, -3, -2, -1]], np.array(1 + 2**-40).astype(dtype))
        for value in chosen:
            yield Case(constant(value, dtype), (), np.array([value]))


def compound_cases():
    """Operators inside operators, where a missing parenthesis changes the value."""
    binary = ["subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"]
    families = [(BY_NAME["u32"], binary), (FLOAT32, ["add", "subtract", "divide"]), (BOOL, ["add", "multiply", "less"])]
    for dtype, names in families:
        a, b, c = (operand(dtype, n) for n in range(3))
        x, y, z = inputs = grid(dtype, dtype, dtype)
        for outer, inner in itertools.product(names, names):
            f, g = getattr(np, outer), getattr(np, inner)
            yield Case(apply(outer, apply(inner, a, b), c), inputs, f(g(x, y), z))
            yield Case(apply(outer, a, apply(inner, b, c)), inputs, f(x, g(y, z)))
    a, x = operand(FLOAT32), edge_values(FLOAT32)
    yield Case(apply("negative", apply("negative", a)), (x,), x)
    yield Case(apply("subtract", a, constant(-2, FLOAT32)), (x,), x + 2)
    for half in HALVES:
        a, x = operand(half), np.linspace(-4, 4, 999).astype(half)
        product = apply("multiply", a, constant(10, half))
        yield Case(apply("floor", product), (x,), np.floor(x * half.type(10)))
        yield Case(apply("cast", product, dtype=INT32), (x,), (x * half.type(10)).astype(INT32))
        big = constant(4096, half)
        yield Case(apply("subtract", apply("add", a, big), big), (x,), x + big.value - big.value)
        yield Case(apply("subtract", apply("cast", apply("add", a, big)), big), (x,), x + big.value - big.value)


FAMILIES = [ufunc_cases, other_cases, cast_cases, rounding_cases, literal_cases, compound_cases]


def cases_of(*families):
    with np.errstate(all="ignore"):
        return [case for family in families for case in family()]


@pytest.mark.parametrize(("family", "dialect"), [*((family, CUDA) for family in FAMILIES), (compound_cases, HOST)])
def test_values_are_numpys_with_no_undefined_behaviour(family, dialect, tmp_path, capfd):
    cases = cases_of(family)
    library = on_host(source_of(cases, dialect), tmp_path)
    failures = []
    for number, case in enumerate(cases):
        found = np.full(case.expected.nbytes, 0x5A, np.uint8).view(case.expected.dtype)
        call(library, f"case{number}", *case.inputs, found, len(found))
        wrong = mismatches(found, case.expected, exact=case.exact, signed_zeros=case.signed_zeros)
        failures += [
            f"{code_of(case.root)} of {[x[n] for x in case.inputs]} is {found[n]!r}, not {case.expected[n]!r}"
            for n in np.flatnonzero(wrong)[:2]
        ]
    assert not failures, "\n".join(failures)
    assert "runtime error" not in capfd.readouterr().err


def test_the_cases_cover_every_operation():
    assert {case.root.operation for case in cases_of(ufunc_cases, other_cases, cast_cases)} == OPERATIONS - OF_COMPLEX


def test_every_case_compiles_with_nvrtc():
    cases = cases_of(*FAMILIES)
    assert with_nvrtc(source_of(cases)).count(b".entry") == len(cases)


@pytest.mark.parametrize("architecture", [70, 75, 80, 90])
@pytest.mark.parametrize("dialect", [CUDA, FASTMATH])
def test_inline_ptx_assembles_on_each_architecture(dialect, architecture):
    names = {"add", "cast", "exp", "maximum", "minimum", "multiply", "subtract", "tanh"}
    cases = [c for c in cases_of(ufunc_cases) if c.root.operation in names and is_float(c.root.dtype)]
    assert with_nvrtc(source_of(cases, dialect), "cubin", architecture).startswith(b"\x7fELF")


def test_casts_out_of_range_are_defined(tmp_path, capfd):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], FLOAT32)
    cases = [applied("cast", (x,), np.empty(5, dtype)) for dtype in DTYPES if dtype.kind in "iu"]
    library = on_host(source_of(cases), tmp_path)
    for number, case in enumerate(cases):
        call(library, f"case{number}", x, found := case.expected, len(x))
        if found.dtype.kind == "i" or found.itemsize < 4:
            assert set(found.tolist()) == {np.iinfo(found.dtype).min if found.itemsize >= 4 else 0}
    assert "runtime error" not in capfd.readouterr().err


def test_the_sanitizer_would_notice(tmp_path, capfd):
    library = on_host('extern "C" void overflow(int* a) { ++*a; }', tmp_path)
    call(library, "overflow", np.array([2**31 - 1], INT32))
    assert "runtime error" in capfd.readouterr().err


def test_decimal_literals_round_to_their_values():
    for x in np.random.default_rng(0).integers(1, 0x7F7FFFFF, 500, np.uint32).view(FLOAT32):
        written = Fraction(literal(constant(x, FLOAT32)).text.removesuffix("f"))
        distances = [abs(written - Fraction(float(n))) for n in (x, np.nextafter(x, 0), np.nextafter(x, np.inf))]
        assert distances[0] == min(distances)


def test_code_reads_as_a_person_would_write_it():
    a, b = operand(FLOAT32), operand(FLOAT32, 1)
    root = apply("multiply", apply("multiply", constant(0.5, FLOAT32), a), apply("add", b, apply("exp", a)))
    assert str(code_of(root, HOST)) == "0.5f * a[i] * (b[i] + ::expf(a[i]))"
    assert str(code_of(root)) == "ps::times(ps::times(0.5f, a[i]), b[i] + ::expf(a[i]))"
    assert str(stored(FLOAT16, code_of(operand(FLOAT16)))) == "a[i]"


def test_only_halves_take_approximate_instructions_and_only_with_fastmath():
    def ptx(dtype, dialect):
        return with_nvrtc(source_of([applied("tanh", (np.ones(1, dtype),), np.ones(1, dtype))], dialect))

    assert b"tanh.approx" in ptx(FLOAT16, FASTMATH)
    assert b"tanh.approx" not in ptx(FLOAT32, FASTMATH)
    assert b"tanh.approx" not in ptx(FLOAT16, CUDA)


def test_an_operation_outside_numpys_loops_is_our_fault():
    with pytest.raises(InternalError, match="sin on int32"):
        code_of(apply("sin", operand(INT32)))
