"""The functions of `cuda.bindings.driver` that polysched calls, on the stand-in driver, with the real types."""

import ctypes
import functools
import itertools
import re
import struct

from cuda.bindings import driver as cuda

from tests.support.stand_in import driver, streams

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


@exported()
def cuCtxSynchronize():
    driver.Context.synchronize()


@exported()
def cuModuleUnload(handle):
    module = behind(handle, cuda.CUmodule)
    assert not driver.state.queue, "a launch may still need the module"
    driver.state.modules.remove(module)
    for key, made in list(driver.state.handles.items()):
        if made is module or getattr(made, "module", None) is module:
            del driver.state.handles[key]


@exported(cuda.CUfunction)
def cuModuleGetFunction(module, name):
    return behind(module, cuda.CUmodule).get_function(name.decode())


@exported()
def cuFuncSetAttribute(function, attribute, value):
    if attribute != cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES or value > 227 * 1024:
        raise driver.LogicError("invalid argument")
    behind(function, cuda.CUfunction).most_dynamic_bytes = value


@exported()
def cuLaunchKernel(function, x, y, z, width, height, depth, dynamic_bytes, stream, parameters, extra):
    """A kernel that gets less shared memory than it uses would fault, so it is refused here."""
    function = behind(function, cuda.CUfunction)
    if stream != cuda.CU_STREAM_LEGACY or extra or dynamic_bytes > getattr(function, "most_dynamic_bytes", 48 * 1024):
        raise driver.LogicError("invalid argument")
    text = function.module.source.partition(f"{function.name}(")[2].partition("__global__")[0]
    if any(int(used) + 1024 > dynamic_bytes for used in re.findall(r"dynamic_shared<(\d+)>", text)):
        raise driver.LogicError("too little shared memory")
    pointers, packed = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p)), b""
    for n, size in enumerate(function.library.parameter_sizes(function.name)):
        packed += bytes(-len(packed) % size) + ctypes.string_at(pointers[n], size)
    driver.state.queue.append(function.launch((x, y, z), (width, height, depth), packed))
    driver.state.launches += 1


@exported(cuda.CUevent)
def cuEventCreate(flags):
    return streams.Event()


@exported()
def cuEventRecord(event, stream):
    behind(event, cuda.CUevent).record(stream)


@exported()
def cuStreamWaitEvent(stream, event, flags):
    behind(event, cuda.CUevent).hold(stream)


def cuPointerGetAttribute(attribute, pointer):
    """It needs no context."""
    for start, memory in list(driver.state.memory.items()):
        if start <= pointer < start + len(memory):
            home = driver.state.homes[start]
            answers = {"DEVICE_ORDINAL": home._device._number, "CONTEXT": cuda.CUcontext(home.handle)}
            return cuda.CUresult.CUDA_SUCCESS, answers[attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_")]
    return cuda.CUresult.CUDA_ERROR_INVALID_VALUE, None


FUNCTIONS["cuPointerGetAttribute"] = cuPointerGetAttribute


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
