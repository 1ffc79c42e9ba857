// Graphs whose nodes form one chain.
#include "driver.h"

struct CUgraphExec_st {
  CUcontext context;
  std::shared_ptr<const std::vector<Work>> chain;
};

namespace {

auto& graphs = everlasting<Handles<CUgraph_st>>("graphs");
auto& executables = everlasting<Handles<CUgraphExec_st>>("executable graphs");

}  // namespace

CUgraph adopt(std::shared_ptr<CUgraph_st> graph) { return graphs.add(std::move(graph)); }

void destroy_graphs_of(CUcontext context) { executables.remove_all_in(context); }

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == 0);
    *graph = adopt(std::make_shared<CUgraph_st>());
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve(__func__, [&] { graphs.remove(graph); });
}

// A node's handle is its position, from 1.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t after_count,
                              const CUDA_KERNEL_NODE_PARAMS* p) {
  return serve(__func__, [&] {
    std::vector<Work>& chain = graphs.at(graph)->chain;
    const bool follows_last = chain.empty() ? after_count == 0 : after_count == 1 && size_t(after[0]) == chain.size();
    if (!follows_last) throw Lacking{"a graph that is not a chain"};
    const ptx::Launch launch{
        {p->gridDimX, p->gridDimY, p->gridDimZ}, {p->blockDimX, p->blockDimY, p->blockDimZ}, p->sharedMemBytes, {}};
    chain.push_back(prepared_launch(p->func, launch, p->kernelParams, p->extra));
    *node = CUgraphNode(chain.size());
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return serve(__func__, [&] {
    const auto chain = std::make_shared<const std::vector<Work>>(graphs.at(graph)->chain);
    *executable = executables.add(std::make_shared<CUgraphExec_st>(CUgraphExec_st{current_context(), chain}));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve(__func__, [&] { executables.remove(executable); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return serve(__func__, [&] {
    const Stream stream = stream_of(handle);
    require(executables.at(executable)->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    if (stream->capture) forbid_in_capture();
    enqueue(stream, [chain = executable->chain] {
      for (const Work& work : *chain) work();
    });
  });
}
