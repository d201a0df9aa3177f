// One backward pass through torch's own engine.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace gradwright {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::InputMetadata;
using torch::autograd::Node;
using torch::autograd::variable_list;

// A shared_ptr or an intrusive_ptr, depending on the version of torch.
using NodePtr = decltype(Edge::function);

inline const InputMetadata& metadata_of(const Edge& edge) {
  return edge.function->input_metadata(edge.input_nr);
}

inline edge_list output_edges(const variable_list& outputs) {
  TORCH_CHECK_VALUE(!outputs.empty(), "expected at least one output");
  edge_list edges;
  edges.reserve(outputs.size());
  for (const auto& output : outputs) {
    edges.push_back(torch::autograd::impl::gradient_edge(output));
    TORCH_CHECK(edges.back().is_valid(), "output ", edges.size() - 1, " is in no graph");
  }
  return edges;
}

inline edge_list input_edges(const variable_list& inputs) {
  // To the engine, an empty list means "accumulate into every leaf".
  TORCH_CHECK_VALUE(!inputs.empty(), "expected at least one input");
  edge_list edges;
  edges.reserve(inputs.size());
  for (const auto& input : inputs) {
    TORCH_CHECK(input.requires_grad(), "input ", edges.size(), " does not require grad");
    Edge edge = torch::autograd::impl::gradient_edge(input);
    if (!edge.is_valid()) {
      // A view taken under no_grad has no node. Any node outside the graph stands for it.
      edge = torch::autograd::impl::gradient_edge(at::ones({}).requires_grad_());
    }
    edges.push_back(std::move(edge));
  }
  return edges;
}

inline at::Tensor ones_for(const Edge& root) {
  const auto& metadata = metadata_of(root);
  return at::ones_symint(metadata.shape_as_dim_vector(), metadata.options());
}

// Accelerator nodes run on the engine's own threads. Like torch.autograd, hand those threads the
// caller's context variables, which hold torch.compile's settings. Needs the GIL.
class ContextForDeviceThreads {
 public:
  explicit ContextForDeviceThreads(bool uses_accelerator) {
    if (!uses_accelerator) return;
    PyObject* context = PyContext_CopyCurrent();
    if (context == nullptr) throw py::error_already_set();
    previous_ = Objects::get_state();
    Objects::set("context", std::make_shared<c10::SafePyObject>(context, getPyInterpreter()));
  }
  ContextForDeviceThreads(const ContextForDeviceThreads&) = delete;
  ContextForDeviceThreads& operator=(const ContextForDeviceThreads&) = delete;
  ~ContextForDeviceThreads() {
    if (previous_) Objects::set_state(std::move(*previous_));
  }

 private:
  using Objects = at::impl::ThreadLocalPythonObjects;
  std::optional<Objects> previous_;
};

inline bool any_off_cpu(const variable_list& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const auto& t) { return !t.is_cpu(); });
}

inline torch::autograd::Engine& engine() { return torch::autograd::Engine::get_default_engine(); }

inline variable_list grad(const at::Tensor& y, const variable_list& inputs, bool keep_graph,
                          bool create_graph, bool accumulate_grad) {
  const edge_list roots = output_edges({y});
  const edge_list targets = input_edges(inputs);
  const variable_list cotangents{ones_for(roots[0])};
  if (accumulate_grad) {
    // A non-leaf has no accumulator node; retain_grad is what writes its `.grad`.
    for (const auto& input : inputs) input.retain_grad();
  }
  const ContextForDeviceThreads context(!y.is_cpu() || any_off_cpu(inputs));
  const py::gil_scoped_release no_gil;
  auto gradients =
      engine().execute(roots, cotangents, keep_graph, create_graph, accumulate_grad, targets);
  return accumulate_grad ? variable_list{} : std::move(gradients);
}

}  // namespace gradwright
