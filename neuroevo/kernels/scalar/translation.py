"""Walks a jaxpr, with a `Scalar` for each entry of each array. Calls and loops are written out in full.

Values that depend on no argument but the key are `Hoisted`: JAX computes them outside the program, once for all
candidates.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Literal

from neuroevo.kernels.cell import ROUNDED_MARK, is_marked
from neuroevo.kernels.layer import Unsupported
from neuroevo.kernels.scalar import arrays, elementwise, keys
from neuroevo.kernels.scalar.arrays import Scalars, constants, each
from neuroevo.kernels.scalar.elementwise import ELEMENTWISE, held_as
from neuroevo.kernels.scalar.program import DTYPES, UNSIGNED, Program, Scalar, apply, assemble, reachable
from neuroevo.kernels.scalar.words import pack

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Call:
    """A function of earlier hoisted values and of NumPy arrays, which gives a list of arrays."""

    function: Callable[..., Sequence[Array]] | None  # None gives the key
    args: Sequence["Hoisted | np.ndarray"] = ()
    cause: str = ""  # why it could not be worked out at once, if it needs no key
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False)
class Hoisted:
    call: Call
    index: int  # among the call's results
    aval: Any


@dataclass(frozen=True, eq=False)
class Noise:
    """The hoisted entries that a program reads, after its other inputs."""

    entries: Sequence[tuple[Hoisted, Sequence[int]]]  # places in the value's words

    @property
    def size(self) -> int:
        return sum(len(places) for _, places in self.entries)

    @property
    def largest(self) -> int:
        """The most numbers that an array holds on the way to them."""
        return max([self.size, *(value.aval.size for value in self._values())])

    @property
    def cause(self) -> str:
        return next((value.call.cause for value in self._values() if value.call.cause), "uses random numbers")

    def _values(self) -> Iterator[Hoisted]:
        seen, waiting = set(), [value for value, _ in self.entries]
        while waiting:
            value = waiting.pop()
            if value not in seen:
                seen.add(value)
                waiting += [arg for arg in value.call.args if isinstance(arg, Hoisted)]
                yield value

    def draw(self, key: Array) -> Array:
        """The entries for one key, as words `[size]`."""
        results: dict[Call, Sequence[Array]] = {}

        def read(value: Hoisted | np.ndarray) -> Any:
            return results[value.call][value.index] if isinstance(value, Hoisted) else value

        for call in sorted({value.call for value in self._values()}, key=lambda call: call.serial):
            results[call] = [key] if call.function is None else call.function(*map(read, call.args))
        parts = [(pack(read(value)), places) for value, places in self.entries]
        return jnp.concatenate([x if len(places) == len(x) else x[np.array(places)] for x, places in parts])


def _evaluator(jaxpr: Any, equation: Any, variables: Sequence[Any]) -> Callable[..., Sequence[Array]]:
    """One equation of `jaxpr`, as a function of the values of these variables."""
    alone = jaxpr.replace(constvars=[], invars=list(variables), eqns=[equation], outvars=list(equation.outvars))
    return lambda *values: jax.core.eval_jaxpr(alone, [], *values)


MAX_ENTRIES, MAX_TABLE = 1024, 2**16  # of an array that varies, and of a constant one
MAX_INSTRUCTIONS = 8000  # a longer program takes seconds to compile
MAX_WORK = 10 * MAX_INSTRUCTIONS  # expressions that may be made on the way, and so a bound on this module's time
MAX_PAIRS = 2**18  # entries of an operand times entries of the result, where a rule may meet each with each

# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr") | {"custom_vmap_call": "call"}
CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
RULES = ELEMENTWISE | arrays.RULES | arrays.INDEXING | arrays.ALGEBRA | keys.RULES
QUADRATIC = {*arrays.INDEXING, *arrays.ALGEBRA, "dot_general", "sort", "top_k"}
WIRING = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "concatenate", "copy")

# A parameter that a rule does not name makes the translation fail, unless it is unset or stands here. These say where
# or how quickly to compute, or what the derivative is, or they repeat what the types say. None changes a value.
HINTS = {"sharding", "out_sharding", "weak_type"}
HARMLESS = {
    "name": "name",
    "pvary": "axes",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "device_put": "devices srcs copy_semantics",
    "dot_general": "preferred_element_type",
    **dict.fromkeys(("sort", "top_k"), "is_stable"),
    "triangular_solve": "conjugate_a",
    **dict.fromkeys(("random_seed", "random_wrap"), "impl"),
    **dict.fromkeys(("gather", "scatter"), "indices_are_sorted unique_indices"),
    # Here the primitive's name says what `update_jaxpr` does. That of a plain scatter is a function of the user's.
    **{f"scatter-{name}": "indices_are_sorted unique_indices update_jaxpr" for name in arrays.COMBINED},
    "cond": "branches_platforms",
    "scan": "unroll linear _split_transpose ft_out",
    "jit": "name inline keep_unused donated_invars ctx_mesh in_shardings out_shardings in_layouts out_layouts",
    **dict.fromkeys(("checkpoint", "remat2"), "prevent_cse differentiated policy"),
    "custom_jvp_call": "jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    "custom_vmap_call": "rule in_tree out_tree",
}

Value = Scalars | Hoisted


class _Located(Unsupported):
    """Its message ends with the line of the user's source."""


def translate(closed: Any, *, keyed: bool = False) -> tuple[Program, Noise]:
    """The scalar program of a closed jaxpr.

    Its inputs are the entries of the arguments, in row-major order, and then the entries of the noise. Its outputs
    are the entries of the results. A key counts as two uint32.

    Args:
        closed: a function of small arrays.
        keyed: whether the first argument is a key that is no input. What depends on it alone is then the noise.

    Raises:
        Unsupported: with a clause that wants a subject, such as "uses `eigh` (task.py:12)".
    """
    walk = _Walk()
    given: list[Value] = [Hoisted(Call(None), 0, closed.in_avals[0])] if keyed else []
    inputs: list[Scalar] = []
    for aval in closed.in_avals[keyed:]:
        value, entries = _fresh(aval)
        given.append(value)
        inputs += entries
    outputs = [x for result in walk.call(closed, given) for x in _entries(walk.scalars(result))]

    used, drawn = set(reachable(outputs)), []
    for source, (_, entries) in walk.noise.items():
        if places := [i for i, x in enumerate(entries) if x in used]:
            drawn.append((source, places))
            inputs += [entries[i] for i in places]
    program, noise = assemble(inputs, outputs), Noise(drawn)
    if drawn and not keyed:
        raise Unsupported(noise.cause)
    if len(program.instructions) > MAX_INSTRUCTIONS:
        raise Unsupported(f"needs {len(program.instructions)} operations, and {MAX_INSTRUCTIONS} is the limit")
    return program, noise


def _fits(aval: Any) -> bool:
    return keys.supported(aval.dtype) if keys.is_key(aval.dtype) else held_as(aval.dtype) in DTYPES


def _check(aval: Any, limit: int = MAX_ENTRIES) -> None:
    if not hasattr(aval, "dtype") or not _fits(aval):
        raise Unsupported(f"computes with {getattr(aval, 'dtype', aval)}")
    if aval.size > limit:
        raise Unsupported(f"computes with an array of {aval.size} numbers, and {limit} is the limit")


def _fresh(aval: Any) -> tuple[Scalars, list[Scalar]]:
    """An array of new inputs, and its words."""
    _check(aval)
    key = keys.is_key(aval.dtype)
    shape, dtype = ((*aval.shape, 2), UNSIGNED) if key else (aval.shape, held_as(aval.dtype))
    entries = each(lambda _: Scalar("input", dtype), np.empty(shape, object))
    return keys.wrap(entries) if key else entries, list(entries.flat)


def _entries(value: Scalars) -> list[Scalar]:
    return [word for x in value.flat for word in ((x.high, x.low) if isinstance(x, keys.Key) else (x,))]


def _known(value: Value) -> bool:
    return not isinstance(value, Hoisted) and all(isinstance(x, Scalar) and x.known for x in value.flat)


def _constant(value: Any, aval: Any) -> Value:
    if isinstance(value, jax.core.Tracer) or keys.is_key(aval.dtype) or aval.size > MAX_TABLE:
        return Hoisted(Call(lambda: [value], cause=f"uses a constant {aval.str_short()}"), 0, aval)
    return constants(value, aval.dtype)


def _place(equation: Any) -> str:
    """The file and line that made an equation, unless that was JAX or this package."""
    found = re.match(r"(.+?):(\d+)", source_info_util.summarize(equation.source_info))
    if not found or Path(__file__).parents[2] in Path(found[1]).parents:
        return ""
    return f"{Path(found[1]).name}:{found[2]}"


def _check_parameters(name: str, params: Mapping[str, Any], known: Collection[str]) -> None:
    for key, value in params.items():
        is_unset = value is None or (isinstance(value, tuple) and not value)
        if not (key in known or is_unset or key in HINTS or key in HARMLESS.get(name, "").split()):
            raise Unsupported(f"uses `{name}` with `{key}`")


@functools.cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    return [key for key, kind in inspect.signature(rule).parameters.items() if kind.kind == kind.KEYWORD_ONLY]


def _bind(rule: Callable[..., Any], name: str, equation: Any) -> Callable[..., Any]:
    """The rule as a function of the operands alone. Raises Unsupported if it does not know a parameter."""
    known, offered = _keywords(rule), equation.params | {"result": equation.outvars[0].aval}
    _check_parameters(name, equation.params, known)
    return functools.partial(rule, **{key: offered[key] for key in known if key in offered})


class _Walk:
    def __init__(self) -> None:
        self.noise: dict[Hoisted, tuple[Scalars, list[Scalar]]] = {}
        self.work = 0

    def scalars(self, value: Value) -> Scalars:
        if not isinstance(value, Hoisted):
            return value
        if value not in self.noise:
            self.noise[value] = _fresh(value.aval)
        return self.noise[value][0]

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, consts = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, [])
        values = {v: _constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Value:
            return _constant(variable.val, variable.aval) if isinstance(variable, Literal) else values[variable]

        needed = {v for v in jaxpr.outvars if not isinstance(v, Literal)}
        equations = []
        for equation in reversed(jaxpr.eqns):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                needed.update(v for v in equation.invars if not isinstance(v, Literal))
                equations.append(equation)
        for equation in reversed(equations):
            try:
                results = self._equation(jaxpr, equation, [read(v) for v in equation.invars])
            except Unsupported as reason:
                if isinstance(reason, _Located) or not _place(equation):
                    raise
                raise _Located(f"{reason} ({_place(equation)})") from None
            except (TypeError, ValueError, LookupError, AttributeError) as error:  # JAX changes its primitives freely
                raise Unsupported(f"uses `{equation.primitive.name}` in an unknown form ({error!r:.80})") from error
            values.update(zip(equation.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _equation(self, jaxpr: Any, equation: Any, operands: list[Value]) -> Sequence[Value]:
        if equation.effects or not all(isinstance(x, Hoisted) or _known(x) for x in operands):
            return self._expand(equation, operands)
        cause, work = "", self.work
        if not any(isinstance(x, Hoisted) for x in operands):
            try:
                return self._expand(equation, operands)
            except Unsupported as reason:
                cause, self.work = str(reason), work
        given = {
            v: x if isinstance(x, Hoisted) else each(lambda entry: entry.value, x).astype(v.aval.dtype)
            for v, x in zip(equation.invars, operands, strict=True)
            if not isinstance(v, Literal)
        }
        call = Call(_evaluator(jaxpr, equation, list(given)), list(given.values()), cause)
        return [Hoisted(call, i, v.aval) for i, v in enumerate(equation.outvars)]

    def _expand(self, equation: Any, operands: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        self._spend(1)
        if is_marked(equation, "max", ROUNDED_MARK) and equation.outvars[0].aval.dtype == np.float32:
            return [each(functools.partial(apply, "fence"), self.scalars(operands[0]))]
        if name in CALLS:
            _check_parameters(name, params, [CALLS[name]])
            return self.call(params[CALLS[name]], operands)
        if name == "call_hi_primitive":  # later series of JAX keep some of `jnp` as one equation until they compile
            plain = functools.partial(equation.primitive.to_lojax, **params)
            return self.call(jax.make_jaxpr(plain)(*(v.aval for v in equation.invars)), operands)
        if name in _CONTROL_FLOW:
            return _bind(_CONTROL_FLOW[name], name, equation)(self, operands)
        return self._primitive(equation, operands)

    def _spend(self, work: int, ahead: int = 0) -> None:
        self.work += work
        if self.work + ahead > MAX_WORK:
            raise Unsupported(f"needs more than {MAX_INSTRUCTIONS} operations, which is the limit")

    def _primitive(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name.replace("scatter_", "scatter-")
        if name not in RULES:
            raise Unsupported(f"uses `{name}`")
        rule, is_elementwise = _bind(RULES[name], name, equation), name in ELEMENTWISE
        avals, result = [v.aval for v in equation.invars], equation.outvars[0].aval
        tables = [_known(x) for x in operands]
        if not (all(tables) and name in WIRING):  # which also serves constants of any type and size
            for aval, table in zip(avals, tables, strict=True):
                _check(aval, MAX_TABLE if table and not is_elementwise else MAX_ENTRIES)
            _check(result)
        if name in QUADRATIC and max(aval.size for aval in avals) * result.size > MAX_PAIRS:
            raise Unsupported(f"uses `{name}` on an array of {max(aval.size for aval in avals)} numbers")
        if name in elementwise.ON_WORDS_ALONE and held_as(avals[0].dtype) != avals[0].dtype:
            raise Unsupported(f"uses `{name}` on {avals[0].dtype}")
        if name in QUADRATIC and keys.is_key(result.dtype):
            raise Unsupported(f"uses `{name}` on keys")
        if result.size > MAX_TABLE:
            _check(result, MAX_TABLE)

        first, entries = Scalar.made(), [self.scalars(x) for x in operands]
        if is_elementwise:
            rule = functools.partial(each, keys.select if keys.is_key(result.dtype) else rule)
        results = rule(*entries)
        results = [np.asarray(x, object) for x in (results if isinstance(results, list) else [results])]
        if not keys.is_key(result.dtype) and held_as(result.dtype) != result.dtype:
            results[0] = each(lambda x: elementwise.wrap(x, result.dtype), results[0])
        if not (all(tables) and name in WIRING):
            self._spend(Scalar.made() - first)
        return list(results)

    def linear_solve(self, operands: list[Value], *, const_lengths: Any, jaxprs: Any) -> list[Value]:
        first = sum(const_lengths[:2])
        return self.call(jaxprs.solve, operands[first : first + const_lengths.solve] + operands[sum(const_lengths) :])

    def cond(self, operands: list[Value], *, branches: Sequence[Any]) -> list[Value]:
        which = self.scalars(operands[0]).item()
        if which.known:
            return self.call(branches[int(which.value)], operands[1:])
        results: list[Value] = []
        outcomes = zip(*(self.call(branch, operands[1:]) for branch in branches), strict=True)
        for aval, cases in zip(branches[0].out_avals, outcomes, strict=True):
            choose: Callable[..., Any] = keys.select if keys.is_key(aval.dtype) else ELEMENTWISE["select_n"]
            results.append(each(choose, which, *map(self.scalars, cases)))
        return results

    def scan(
        self,
        operands: list[Value],
        *,
        jaxpr: Any,
        length: int,
        reverse: bool,
        num_consts: int = 0,
        num_carry: int = 0,
        ft_in: Any = None,
    ) -> list[Value]:
        if ft_in is not None:  # from JAX 0.11 on
            num_consts, num_carry, _ = (len(list(part)) for part in ft_in.unpack())
        end = num_consts + num_carry
        consts, carry, sequences = operands[:num_consts], operands[num_consts:end], operands[end:]
        rows: dict[int, list[Value]] = {}
        for i in range(length)[:: -1 if reverse else 1]:
            before = self.work
            results = self.call(jaxpr, [*consts, *carry, *(_row(x, i) for x in sequences)])
            self._spend(1, ahead=(self.work + 1 - before) * (length - len(rows) - 1))
            carry, rows[i] = results[:num_carry], results[num_carry:]
        stacked = [np.empty((length, *aval.shape), object) for aval in jaxpr.out_avals[num_carry:]]
        for i, row in rows.items():
            for whole, value in zip(stacked, row, strict=True):
                whole[i, ...] = self.scalars(value)
        return [*carry, *stacked]

    def while_loop(
        self, operands: list[Value], *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
    ) -> list[Value]:
        end = cond_nconsts + body_nconsts
        carry = operands[end:]
        while True:
            self._spend(1)
            (more,) = self.call(cond_jaxpr, operands[:cond_nconsts] + carry)
            if not _known(more) or self.scalars(more).shape:
                raise Unsupported("has a `while` loop whose length is not fixed")
            if not self.scalars(more).item().value:
                return carry
            carry = self.call(body_jaxpr, operands[cond_nconsts:end] + carry)


_CONTROL_FLOW: dict[str, Callable[..., list[Value]]] = {
    "custom_linear_solve": _Walk.linear_solve,
    "cond": _Walk.cond,
    "scan": _Walk.scan,
    "while": _Walk.while_loop,
}


def _row(sequence: Value, i: int) -> Value:
    if not isinstance(sequence, Hoisted):
        return sequence[i, ...]
    aval = jax.core.ShapedArray(sequence.aval.shape[1:], sequence.aval.dtype)
    return Hoisted(Call(lambda x: [jnp.asarray(x)[i]], [sequence]), 0, aval)
