"""From a tree to the C++ function that runs all of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files

from polysched.codegen.c.float_operations import Dialect
from polysched.codegen.cpu.forms import plainly, stored_as
from polysched.codegen.cpu.library import one_form_each
from polysched.codegen.cpu.polls import has_polls, with_polls
from polysched.codegen.cpu.printer import CALL, METER, HostPrinter
from polysched.codegen.executable import Argument, Executable, KernelFunction
from polysched.codegen.gpu.generate import assembled
from polysched.codegen.gpu.kernel_source import arguments_of, declaration_of
from polysched.codegen.identifiers import identifier
from polysched.codegen.prelude import prelude
from polysched.lower.addresses import Memory
from polysched.lower.cpu.local_buffers import Torn, declared, localize, torn
from polysched.lower.cpu.nest import Loops
from polysched.lower.cpu.nodes import arrays_in
from polysched.lower.cpu.panels import pack
from polysched.lower.cpu.stores import stored_once
from polysched.lower.cpu.unrolling import written_out
from polysched.lower.cpu.vectors import Shaper
from polysched.lower.ir import KernelCall, Node, Run
from polysched.lower.lowered import LoweredKernel, Work, works
from polysched.lower.walk import walk
from polysched.model.affine import size_names, to_sizes
from polysched.model.index import TRUE, Index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.polyhedra.context import budget


def generate_for_host(state: State, for_gpu: Callable[[], Executable]) -> Executable:
    """For a state that `is_native`. Its one kernel takes a struct of its arguments, and a `ps::Caller`."""
    name, ranges = f"{identifier(state.signature.name).rstrip('_')}_host", state.sizes.ranges
    body, memory = _body(state, name)
    faults: dict[str, int] = {}
    dialect = Dialect(is_cuda=False, fastmath=state.fastmath)
    printer = HostPrinter(
        memory, state.sizes.names, ranges, lambda text: faults.setdefault(text, len(faults) + 1), dialect
    )
    used = arrays_in(body)
    for array in (array for array in state.arrays if array in used):
        printer.names.of("array", array)
    polled = with_polls(body, ranges)
    lines = [METER] * has_polls(polled) + printer.lines(polled, ranges)
    named = arguments_of(state, LoweredKernel((), to_sizes(TRUE), (), ()), printer)
    arguments = tuple(x for x in named if x.kind != "array" or memory.arrays[x.source].scope == "global")
    text = _function(name, state, arguments, lines)
    text = prelude(text) + text
    library = "" if state.fastmath else one_form_each(text)
    headers = ["host.h", "caller.h", *["polls.h"] * has_polls(polled)]
    source = "".join((files(__package__) / one).read_text(encoding="utf-8") for one in headers) + library + text
    kernels = (KernelFunction(name, arguments, (1, 1, 1), (1, 1, 1), 0),) if body else ()
    return replace(assembled(state, source, kernels, (KernelCall(0, ()),) if body else (), faults), for_gpu=for_gpu)


def _body(state: State, name: str, avoided: Collection[Torn] = ()) -> tuple[list[Node], Memory]:
    ranges = state.sizes.ranges
    with budget(f"lowering {name}"):
        loops = Loops(state)
        private, panels = localize(loops, avoided), pack(loops)
    private |= {array: panel.avoiding(avoided) for array, panel in panels.items()}
    memory = Memory(state.arrays, [local.array for local in private.values()])

    def expand(work: Work | LoweredKernel, values: Mapping[str, Index], known: Ranges) -> Sequence[Node]:
        assert isinstance(work, Work)
        return [Run(memory.addressed(work.bodies, values, known))]

    plain: list[Node] = []
    for item in loops.items(state.tree):
        with budget(f"generating {name}"):
            named = (size for work, _ in works([item]) for size in size_names(work.where.get_space()))
            context = state.sizes.about(size for size in named if size not in loops.by_variable)
            plain += walk([item], context, ranges, expand, {})
    if not avoided and (found := torn(plain, private)):
        return _body(state, name, found)
    body: list[Node] = []
    shaper = Shaper.outermost(loops, memory, panels)
    for node in declared(written_out(plain, lambda variable: loops.by_variable[variable].unroll, ranges), private):
        with budget(f"generating {name}"):
            body += plainly(stored_once(shaper.shaped([node]), memory, ranges))
    return body, memory


def _function(name: str, state: State, arguments: Sequence[Argument], lines: Sequence[str]) -> str:
    """The loops are in a function of their own, so that each pointer is a `__restrict__` parameter.

    A thread that has forked would wait for ever for the threads that OpenMP kept for it, whichever library started
    them. Inside another region, even of one thread, libgomp leaves those alone and starts new ones.
    """
    in_memory = [replace(one, dtype=stored_as(one.dtype)) if one.kind == "array" else one for one in arguments]
    parameters = [declaration_of(one, state, one.source in state.written, False) for one in in_memory]
    return "\n".join([
        f"struct {name}_arguments {{", *(f"  {one};" for one in parameters), "};", "",
        f"static __attribute__((noinline)) void {name}_loops(",
        *(f"    {one}," for one in parameters), f"    ps::Call& {CALL}) {{",
        *(f"  {line}" for line in lines), "}", "",
        f'extern "C" void {name}(const {name}_arguments* given, const ps::Caller* caller) {{',
        "  ps::Call call{*caller};",
        f"  const auto run = [&] {{ {name}_loops({''.join(f'given->{one.name}, ' for one in arguments)}call); }};",
        "  if (caller->has_forked) {", "    #pragma omp parallel num_threads(1)", "    run();",
        "  } else {", "    run();", "  }",
        "  call.end();", "}", "",
    ])  # fmt: skip
