// What keeps a schedule from being replayed.
//
// A replay runs outside a graph task, which torch lets no extension create. Foreign code (a hook, a
// custom Function, a tensor subclass) may ask the task for its id or queue a callback on it, and
// there is no telling beforehand. So only torch's own CPU nodes are replayed.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/Type.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_hook.h>

#include <cstring>
#include <string>
#include <string_view>
#include <typeindex>

#include "schedule.h"

namespace gradwright {

// The reason, in words, to use the engine; nullopt if there is none.
using Obstacle = std::optional<std::string>;

inline bool is_builtin(const Node& node) {
  static std::unordered_map<std::type_index, bool> known;  // Guarded by the GIL.
  const auto [entry, is_new] = known.try_emplace(typeid(node), false);
  if (is_new) {
    const std::string type = c10::demangle(typeid(node).name());
    entry->second = type.starts_with("torch::autograd::generated::") ||
                    type == "torch::autograd::CopyBackwards";
  }
  return entry->second;
}

// Only the getters of a built-in node's Python type list its saved tensors. They are called on a
// stand-in, because a node keeps its Python object for life, and from torch 2.13 a long chain of
// such nodes overflows the stack when it is freed.
inline bool has_saved_tensor_hooks(const NodePtr& node) {
  static std::unordered_map<std::type_index, const PyGetSetDef*> getters;  // Guarded by the GIL.
  const Node& concrete = *node;
  if (getters.count(typeid(concrete)) == 0) {
    const auto object =
        py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
    if (!object) throw py::error_already_set();
    getters[typeid(concrete)] = Py_TYPE(object.ptr())->tp_getset;
  }
  torch::autograd::THPCppFunction stand_in{};
  stand_in.cdata = node;
  for (auto* getter = getters[typeid(concrete)]; getter && getter->name; ++getter) {
    if (!std::string_view(getter->name).starts_with("_raw_saved_")) continue;
    const auto saved = py::reinterpret_steal<py::object>(
        getter->get(reinterpret_cast<PyObject*>(&stand_in), getter->closure));
    if (!saved) {
      PyErr_Clear();  // The graph was freed; running it reports that.
      continue;
    }
    const py::tuple variables =
        py::isinstance<py::tuple>(saved) ? py::tuple(saved) : py::tuple(py::make_tuple(saved));
    for (const py::handle variable : variables) {
      if (!variable.is_none() && !variable.attr("unpack_hook").is_none()) return true;
    }
  }
  return false;
}

inline Obstacle tensor_obstacle(const Node& node) {
  for (uint32_t i = 0; i < node.num_inputs(); ++i) {
    const InputMetadata& metadata = node.input_metadata(i);
    if (!metadata.device().is_cpu()) {
      return c10::str(node.name(), " is on ", metadata.device(), ", whose streams need the engine");
    }
    if (metadata.is_tensor_subclass() || metadata.is_nested_tensor()) {
      return node.name() + " works on a tensor subclass or a nested tensor";
    }
  }
  return std::nullopt;
}

inline Obstacle code_obstacle(NodePtr node) {
  // An in-place op on a view hides its real node inside a CopySlices.
  while (const auto* wrapper = dynamic_cast<const torch::autograd::CopySlices*>(node.get())) {
    node = NodePtr(wrapper->fn);
    if (!node) return "part of the graph has been freed";
  }
  if (!is_builtin(*node)) return node->name() + " is a custom node, which may queue callbacks";
  if (has_saved_tensor_hooks(node)) {
    return node->name() + " has saved-tensor hooks, as under checkpointing or offloading";
  }
  return std::nullopt;
}

// Outside a graph task a node computes every gradient it can, wanted or not. That is accepted only
// for the ops below, whose spare gradients cannot fail, and only while it costs less than the
// replay saves. Costs are in kernel launches, about a microsecond each.
inline Obstacle waste_obstacle(const Schedule& schedule) {
  static const std::unordered_map<std::string, double> kKernelsPerGradient{
      {"AddBackward0", 0.5}, {"SubBackward0", 1},   {"MulBackward0", 1},  {"DivBackward0", 4},
      {"CatBackward0", 1},   {"StackBackward0", 1}, {"WhereBackward0", 2}};
  constexpr double kElementsPerLaunch = 1000;

  double budget = schedule.steps.size();  // The engine's queue costs more than a launch per node.
  for (const Step& step : schedule.steps) {
    for (size_t i = 0; i < step.destinations.size(); ++i) {
      const Edge& edge = step.node->next_edge(i);
      if (!edge.is_valid() || step.destinations[i].wanted()) continue;
      const auto kernels = kKernelsPerGradient.find(step.node->name());
      const bool is_cheap = kernels != kKernelsPerGradient.end() &&
                            metadata_of(edge).layout() == at::kStrided &&
                            !tensor_obstacle(*edge.function);
      if (is_cheap) {
        double elements = 1;
        for (const auto& size : step.node->input_metadata(0).shape_as_dim_vector()) {
          elements *= size.expect_int();
        }
        budget -= kernels->second * (1 + elements / kElementsPerLaunch);
      }
      if (!is_cheap || budget < 0) {
        return "a replay of " + step.node->name() + " would compute gradients that no input needs";
      }
    }
  }
  return std::nullopt;
}

// What is fixed once the graph exists. Needs the GIL.
inline Obstacle graph_obstacle(const Schedule& schedule) {
  for (const Step& step : schedule.steps) {
    if (auto found = tensor_obstacle(*step.node)) return found;
    if (!step.runs()) continue;
    if (auto found = code_obstacle(step.node)) return found;
  }
  return waste_obstacle(schedule);
}

// Removing a Python hook leaves its holder on the node, with an empty dict. torch does not export
// the holders' type information, so they are recognised by name.
template <typename Holder, typename Hooks>
bool any_live(const Hooks& hooks, const char* holder_name) {
  for (const auto& hook : hooks) {
    const auto& base = *hook;
    if (std::strstr(typeid(base).name(), holder_name) == nullptr) return true;
    if (PyDict_Size(static_cast<const Holder&>(base).dict) != 0) return true;
  }
  return false;
}

inline bool has_hooks(const Step& step) {
  using namespace torch::autograd;
  Node& node = *step.node;
  if (any_live<PyFunctionTensorPreHook>(node.tensor_pre_hooks(), "PyFunctionTensorPreHook")) {
    return true;
  }
  return step.runs() && (any_live<PyFunctionPreHook>(node.pre_hooks(), "PyFunctionPreHook") ||
                         any_live<PyFunctionPostHook>(node.post_hooks(), "PyFunctionPostHook"));
}

// What can change from one call to the next. Needs the GIL.
inline Obstacle call_obstacle(const Schedule& schedule) {
  if (torch::autograd::AnomalyMode::is_enabled()) return "anomaly mode is on";
  // The nodes would consult the outer task, and skip the gradients that it does not need.
  if (torch::autograd::get_current_graph_task_id() != -1) return "another backward pass is running";
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0) return "a dispatch mode is active";
  for (const Step& step : schedule.steps) {
    if (has_hooks(step)) return step.node->name() + " has a hook, which may queue callbacks";
  }
  return std::nullopt;
}

// Whether a pass may run under vmap: no foreign code may see a batched gradient, nor keep one.
// `builtin` says that graph_obstacle found nothing, which spares a search. Needs the GIL.
inline bool allows_batching(const Schedule& schedule, bool builtin) {
  if (call_obstacle(schedule)) return false;
  for (const Step& step : schedule.steps) {
    if (!step.node->retains_grad_hooks().empty()) return false;
    if (!builtin && step.runs() && code_obstacle(step.node)) return false;
    for (uint32_t i = 0; i < step.node->num_inputs(); ++i) {
      const InputMetadata& metadata = step.node->input_metadata(i);
      if (metadata.is_tensor_subclass() || metadata.is_nested_tensor()) return false;
      if (metadata.layout() != at::kStrided) return false;
    }
  }
  return true;
}

}  // namespace gradwright
