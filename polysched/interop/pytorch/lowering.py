"""From nodes of an ATen graph to the text of a NumPy function. None of the text comes from a user's strings."""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from polysched.interop.pytorch.operators import aten, attention, convolutions, indexing, pooling
from polysched.interop.pytorch.operators.windows import per_axis
from polysched.interop.pytorch.spellings import SPELLINGS, Rule, Spelling

_aten = torch.ops.aten
_NUMPY = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
_DTYPES = {getattr(torch, name): f"np.{name}" for name in _NUMPY.split()} | {torch.bfloat16: "ml_dtypes.bfloat16"}
_HALVES = torch.float16, torch.bfloat16
# The result's own record says all that these do.
_PLACEMENT = "dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"
# Where NumPy divides an integer by zero, PyTorch raises; with a negative exponent it is the other way round.
_PARTIAL = _aten.div, _aten.floor_divide, _aten.remainder, _aten.fmod, _aten.pow
# Beside halves, these round a number to a half before they use it. The other operators keep it in float32.
_ROUNDING_NUMBERS = _aten.remainder, _aten.fmod, _aten.pow
_ROUNDING_NUMBERS_ON_HOST = _aten.add, _aten.sub, _aten.rsub
# In PyTorch their results are views of a copy of the first operand's whole storage.
_KEEPING_STORAGE = _aten.copy, _aten.select_scatter, _aten.slice_scatter

# What CUDA's attention hands to its backward pass for dropout and for nested tensors. We take neither.
_BOOKKEEPING = (
    "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset", "rng_state", "unused",
    "debug_attn_mask",
)  # fmt: skip
# The only strings that an operator with a spelling takes.
_WORDS = "floor", "trunc", "sum", "prod", "mean", "amax", "amin"

# The globals of the text.
NAMESPACE = {
    module.__name__.rpartition(".")[2]: module
    for module in (ml_dtypes, aten, attention, convolutions, indexing, pooling)
} | {"np": np}


def value_of(node: Node) -> Any:
    """A tensor with no data, or a number that may be symbolic."""
    return node.meta.get("val")


def device_of(node: Node) -> Any:
    """That of an operator's results."""
    return _results(node)[0].device


def rule_of(node: Node) -> Rule:
    return Rule.PLAIN if is_pick(node) else SPELLINGS[str(node.target)].rule


def is_pick(node: Node) -> bool:
    """Whether it takes one of the results of an operator that has several."""
    return node.target is operator.getitem


def is_computed(node: Node) -> bool:
    """Whether a region has to fill this result. Any other only needs to be there."""
    if is_pick(node) and node.args[0].target._schema.returns[node.args[1]].name in _BOOKKEEPING:
        return False
    return isinstance(value_of(node), torch.Tensor)


def operands_of(node: Node) -> list[Node]:
    """The nodes that its spelling reads."""
    found: list[Node] = []
    torch.fx.map_arg((_arguments(node), node.kwargs), found.append)
    return found


def _arguments(node: Node) -> list[Any]:
    if is_pick(node):
        return list(node.args)
    pairs = zip(node.target._schema.arguments, node.args, strict=False)
    return [None if formal.name in _BOOKKEEPING else given for formal, given in pairs]


def _given(node: Node, name: str) -> Any:
    """An argument by its name. None if it is left out."""
    names = [formal.name for formal in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def _results(node: Node) -> list[Any]:
    """The values that its spelling gives."""
    if not isinstance(value := value_of(node), tuple | list):
        return [value]
    pairs = zip(node.target._schema.returns, value, strict=True)
    return [one for formal, one in pairs if formal.name not in _BOOKKEEPING and one is not None]


def obstacle(node: Node) -> str | None:
    """Why a call has to stay with PyTorch, if it does."""
    may_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if may_draw and ("attention" not in str(node.target) or _given(node, "dropout_p")):
        return "it draws from PyTorch's random generator"
    if str(node.target) not in SPELLINGS:
        return "it has no lowering"
    if _given(node, "dropout_p") or _given(node, "return_debug_mask"):
        return "it needs the mask of a dropout"
    values = [*_results(node), *map(value_of, operands_of(node))]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.dtype not in _DTYPES:
            return f"polysched has no dtype for {tensor.dtype}"
        if tensor.layout != torch.strided:
            return f"a tensor has the layout {tensor.layout}"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"a tensor is on {tensor.device.type}"
    if len({tensor.device for tensor in tensors}) > 1 or node.kwargs.get("pin_memory"):
        return "it moves data between devices"
    if not all(isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | int | float) for value in values):
        return "an operand is neither a tensor nor a number"
    return _difference(node)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is _aten._unsafe_view.default


def _difference(node: Node) -> str | None:
    """Where the spelling would not mean what the operator does."""
    packet, floats = node.target.overloadpacket, _results(node)[0].is_floating_point()
    tensors = [value for one in operands_of(node) if isinstance(value := value_of(one), torch.Tensor)]
    module = SPELLINGS[str(node.target)].function.partition(".")[0]
    is_layer = module in ("attention", "convolutions", "indexing", "pooling")
    if is_layer and any(map(_is_empty, [*tensors, _results(node)[0]])):
        return "a tensor is empty"
    if rule_of(node) is Rule.INDEXED and not tensors[0].ndim:
        return "it indexes a tensor with no axis"
    if packet in (_aten.gather, _aten.scatter, _aten.scatter_add, _aten.scatter_reduce) and not tensors[1].ndim:
        return "its index has no axis"
    if isinstance(indices := _given(node, "indices"), list) and any(_is_mask(one) for one in indices if one):
        return "it indexes by a mask"
    if module == "pooling" and _may_step_over_input(node):
        return "a window may hold only padding, and its maximum then has no index"
    if packet in (_aten.avg_pool2d, _aten.avg_pool3d) and not floats:
        return "it takes the mean of integers"
    fractions = any(isinstance(_promoted_as(one), float) for one in (*node.args, *node.kwargs.values()))
    if packet is _aten.arange and (floats or fractions):
        return "NumPy steps through floats in another way"
    if rule_of(node) is Rule.PRODUCT and fractions and not floats:
        return "it scales integers by a float"
    if packet in _PARTIAL and not floats and not _is_positive(node.args[1]):
        return "NumPy treats integers in another way, unless the divisor or exponent is a positive constant"
    if packet in _KEEPING_STORAGE and _shows_storage(node) and not _fills_storage(value_of(node.all_input_nodes[0])):
        return "as_strided reads the storage around its result"
    return None


def _is_empty(tensor: Any) -> bool:
    return bool(statically_known_true(tensor.numel() == 0))


def _may_step_over_input(node: Node) -> bool:
    """Whether the taps of a pooling may lie further apart than an axis of its input is long."""
    if not (dilation := _given(node, "dilation")):
        return False
    rank = 3 if "3d" in str(node.target) else 2
    lengths = value_of(_given(node, "self")).shape[-rank:]
    steps = [value_of(step) if isinstance(step, Node) else step for step in per_axis(rank, tuple(dilation))]
    return not all(statically_known_true(step <= n) for step, n in zip(steps, lengths, strict=True))


def _is_mask(node: Node) -> bool:
    return value_of(node).dtype in (torch.bool, torch.uint8)


def _is_positive(operand: Any) -> bool:
    return type(operand) is int and operand > 0


def _fills_storage(tensor: Any) -> bool:
    return bool(statically_known_true(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()))


def _shows_storage(node: Node) -> bool:
    return any("as_strided" in str(user.target) or (is_view(user) and _shows_storage(user)) for user in node.users)


def source(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], on_host: bool) -> str:
    """A function of the inputs, and then of an array to fill for each output. Equal graphs get equal texts."""
    names = {node: f"in{n}" for n, node in enumerate(inputs)}
    parameters = [*names.values(), *(f"out{n}" for n in range(len(outputs)))]
    counts = Counter[str]()
    lines = []
    for node in nodes:
        if is_pick(node) and not is_computed(node):
            continue
        stem = "result" if is_pick(node) else node.target.overloadpacket.__name__.strip("_")
        counts[stem] += 1
        lines.append(f"{stem}_{counts[stem]} = {_value(node, names, on_host)}")
        names[node] = f"{stem}_{counts[stem]}"
    lines += [f"out{n}[...] = {names[node]}" for n, node in enumerate(outputs)]
    return f"def region({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


def _value(node: Node, names: Mapping[Node, str], on_host: bool) -> str:
    if is_pick(node):
        return f"np.asarray({names[node.args[0]]}[{node.args[1]}], {_DTYPES[value_of(node).dtype]})"
    spelling = SPELLINGS[str(node.target)]
    if on_host and spelling.function.startswith("convolutions."):
        has_fixed_images = all(type(extent) is int for extent in value_of(_given(node, "input")).shape[2:])
        spelling = spelling._replace(keywords=(f"flat={has_fixed_images}",))
    return _call(node, spelling, names)


def _call(node: Node, spelling: Spelling, names: Mapping[Node, str]) -> str:
    (function, rule, keywords), result = spelling, _results(node)[0].dtype
    args, working = [one for one in _arguments(node) if not isinstance(one, torch.dtype)], None
    if rule is Rule.ARITHMETIC:
        working = torch.float32 if result in _HALVES else result
    elif rule is Rule.COMPARISON:
        working = torch.result_type(*[_promoted_as(one) for one in args])
        if working is torch.bfloat16 and isinstance(args[1], int | float):
            args[1] = float(ml_dtypes.bfloat16(args[1]))
    # A condition stays one.
    operands = [
        _operand(node, one, names, None if function == "np.where" and not n else working) for n, one in enumerate(args)
    ]
    options = {key: one for key, one in node.kwargs.items() if key not in _PLACEMENT}
    operands += [f"{key}={_operand(node, one, names, working)}" for key, one in options.items()]
    if result in _HALVES and options.get("rounding_mode") == "trunc":  # Eager truncates the rounded quotient.
        return f"np.trunc(np.asarray(np.divide({operands[0]}, {operands[1]}), {_DTYPES[result]}))"
    if rule is Rule.FACTORY:
        operands.append(f"dtype={_DTYPES[result]}")
    call = f"{function}({', '.join([*operands, *keywords])})"
    if not isinstance(value_of(node), torch.Tensor):  # Each result is cast as it is picked.
        return call
    dtypes = {value.dtype for one in node.all_input_nodes if isinstance(value := value_of(one), torch.Tensor)}
    settled = result in (torch.float32, torch.float64) and (
        working is result or dtypes == {result} or rule is Rule.FACTORY
    )
    return call if settled or rule is Rule.COMPARISON else f"np.asarray({call}, {_DTYPES[result]})"


def _operand(node: Node, operand: Any, names: Mapping[Node, str], working: Any) -> str:
    """The text of an operand, cast to `working`. Eager may first round it to the result's dtype, if that is a half."""
    result, value = _results(node)[0], _promoted_as(operand)
    if result.dtype not in _HALVES or working is None or getattr(value, "dtype", None) == result.dtype:
        return _text(operand, names, working)
    packet = node.target.overloadpacket
    rounds_numbers = packet in _ROUNDING_NUMBERS or (packet in _ROUNDING_NUMBERS_ON_HOST and result.is_cpu)
    if getattr(value, "ndim", 0) or (rounds_numbers and isinstance(value, torch.Tensor | float)):
        return f"np.asarray({_text(operand, names, None)}, {_DTYPES[result.dtype]}).astype({_DTYPES[working]})"
    return _text(operand, names, working)


def _promoted_as(operand: Any) -> Any:
    """What promotes as the operand does."""
    value = value_of(operand) if isinstance(operand, Node) else operand
    return 0 if isinstance(value, torch.SymInt) else 0.0 if isinstance(value, torch.SymFloat) else value


def _text(operand: Any, names: Mapping[Node, str], dtype: Any) -> str:
    """Tensors are cast to `dtype`, unless that is None."""
    if isinstance(operand, Node):
        differs = dtype is not None and getattr(value_of(operand), "dtype", dtype) != dtype
        return f"{names[operand]}.astype({_DTYPES[dtype]})" if differs else names[operand]
    if isinstance(operand, list | tuple):
        return f"({', '.join(_text(one, names, dtype) for one in operand)}{',' * (len(operand) == 1)})"
    if isinstance(operand, float) and not math.isfinite(operand):
        return repr(operand).replace("inf", "np.inf").replace("nan", "np.nan")
    if operand is None or type(operand) in (bool, int, float) or operand in _WORDS:
        return repr(operand)
    raise TypeError(f"no operator with a spelling takes {operand!r}")
