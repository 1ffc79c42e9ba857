"""The functions of `cuda.bindings.driver` that graphs need, on the stand-in driver. Their types are the real ones."""

import ctypes
import functools
import itertools
import struct

from cuda.bindings import driver as cuda

from tests.support.stand_in import driver

FUNCTIONS = {}
_numbers = itertools.count(0x1000)


class NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, as cuda.h lays it out."""

    _fields_ = (
        ("func", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("extra", ctypes.c_void_p),
    )


def exported(kind=None):
    """A function returns a status, and a handle of this `kind` for what it has made."""

    def export(function):
        @functools.wraps(function)
        def call(*arguments):
            try:
                driver.state.context(function.__name__)
                made = function(*arguments)
            except driver.MemoryError:
                return (cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)[: 1 + bool(kind)]
            except driver.LogicError:
                return (cuda.CUresult.CUDA_ERROR_INVALID_VALUE, None)[: 1 + bool(kind)]
            if kind is None:
                return (cuda.CUresult.CUDA_SUCCESS,)
            driver.state.handles[kind, number := next(_numbers)] = made
            return cuda.CUresult.CUDA_SUCCESS, kind(number)

        FUNCTIONS[function.__name__] = call
        return call

    return export


def behind(handle, kind):
    if not isinstance(handle, kind | int) or (kind, int(handle)) not in driver.state.handles:
        raise driver.LogicError("invalid handle")
    return driver.state.handles[kind, int(handle)]


def alive(kind):
    return sum(key[0] is kind for key in driver.state.handles)


@exported(cuda.CUmodule)
def cuModuleLoadData(image):
    return driver.Module(image)


@exported(cuda.CUfunction)
def cuModuleGetFunction(module, name):
    return behind(module, cuda.CUmodule).get_function(name.decode())


@exported(cuda.CUgraph)
def cuGraphCreate(flags):
    return []


@exported(cuda.CUgraphNode)
def cuGraphAddKernelNode(graph, dependencies, count, parameters):
    """The arguments are copied now. A graph that is no chain has no one order, and is refused."""
    nodes, record = behind(graph, cuda.CUgraph), NodeParameters.from_address(parameters.getPtr())
    if [id(behind(node, cuda.CUgraphNode)) for node in dependencies[:count]] != [id(node) for node in nodes[-1:]]:
        raise driver.LogicError("not a chain")
    function = behind(record.func, cuda.CUfunction)
    sizes = function.library.parameter_sizes(function.name)
    values = [
        int.from_bytes(ctypes.string_at(record.parameters[n], size), "little", signed=True)
        for n, size in enumerate(sizes)
    ]
    nodes.append(function.launch(tuple(record.grid), tuple(record.block), struct.pack(function.layout, *values)))
    return nodes[-1]


@exported(cuda.CUgraphExec)
def cuGraphInstantiate(graph, flags):
    if len(nodes := behind(graph, cuda.CUgraph)) > driver.state.graph_capacity:
        raise driver.MemoryError
    return list(nodes)


@exported()
def cuGraphLaunch(executable, stream):
    nodes = behind(executable, cuda.CUgraphExec)
    if stream != cuda.CU_STREAM_LEGACY or nodes[0][0].module.context != driver.state.context("cuGraphLaunch"):
        raise driver.LogicError("PyCUDA's copies and launches would not wait for this graph")
    driver.state.queue += nodes
    driver.state.graph_launches += 1


@exported()
def cuGraphDestroy(graph):
    behind(graph, cuda.CUgraph)
    del driver.state.handles[cuda.CUgraph, int(graph)]


@exported()
def cuGraphExecDestroy(executable):
    behind(executable, cuda.CUgraphExec)
    del driver.state.handles[cuda.CUgraphExec, int(executable)]
