// A description of a graph, read without making a Python object for each node.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "obstacles.h"

namespace gradwright {

// Nodes are numbered as a depth-first walk from the outputs finds them. All methods need the GIL.
class Description {
 public:
  explicit Description(const variable_list& outputs) {
    for (const Edge& edge : output_edges(outputs)) {
      roots_.emplace_back(number(edge.function), edge.input_nr);
    }
    while (!pending_.empty()) {
      const size_t at = pending_.back();
      pending_.pop_back();
      for (const Edge& edge : nodes_[at]->next_edges()) {
        if (edge.is_valid()) number(edge.function);
      }
    }
  }

  // The structure itself, written out, so that equal keys mean equal structures.
  py::bytes key() const {
    std::string key;
    const auto put = [&key](int64_t value) {
      key.append(reinterpret_cast<const char*>(&value), sizeof value);
    };
    put(roots_.size());
    for (const auto& [node, output] : roots_) put(node << 32 | output);
    for (const NodePtr& node : nodes_) {
      key.append(node->name()).push_back('\0');
      put(int64_t{node->num_outputs()} << 32 | node->num_inputs());
      for (const Edge& edge : node->next_edges()) {
        put(edge.is_valid() ? numbers_.at(edge.function.get()) << 32 | edge.input_nr : -1);
      }
      for (uint32_t i = 0; i < node->num_inputs(); ++i) {
        const auto shape = shape_of(node->input_metadata(i));
        put(static_cast<int64_t>(dtype_of(node->input_metadata(i))) << 32 |
            (shape ? shape->size() + 1 : 0));
        for (const int64_t size : shape.value_or(Shape{})) put(size);
      }
    }
    return key;
  }

  const auto& roots() const { return roots_; }

  // For each node: its name, its edges, and the shape and dtype of each forward output.
  py::list structure() const {
    py::list records;
    for (const NodePtr& node : nodes_) {
      py::list edges, outputs;
      for (const Edge& edge : node->next_edges()) {
        edges.append(edge.is_valid() ? py::object(py::make_tuple(numbers_.at(edge.function.get()),
                                                                 edge.input_nr))
                                     : py::none());
      }
      for (uint32_t i = 0; i < node->num_inputs(); ++i) {
        const auto shape = shape_of(node->input_metadata(i));
        py::tuple sizes(shape ? shape->size() : 0);
        for (size_t dim = 0; dim < sizes.size(); ++dim) sizes[dim] = (*shape)[dim];
        outputs.append(py::make_tuple(shape ? py::object(sizes) : py::none(),
                                      dtype_of(node->input_metadata(i))));
      }
      records.append(py::make_tuple(node->name(), py::tuple(edges), py::tuple(outputs)));
    }
    return records;
  }

  // The nodes with tensor hooks, those with hooks of their own, and those that retain a `.grad`.
  auto hooks() const {
    using namespace torch::autograd;
    std::array<std::vector<size_t>, 3> found;
    for (size_t at = 0; at < nodes_.size(); ++at) {
      Node& node = *nodes_[at];
      if (any_live<PyFunctionTensorPreHook>(node.tensor_pre_hooks(), "PyFunctionTensorPreHook")) {
        found[0].push_back(at);
      }
      if (any_live<PyFunctionPreHook>(node.pre_hooks(), "PyFunctionPreHook") ||
          any_live<PyFunctionPostHook>(node.post_hooks(), "PyFunctionPostHook")) {
        found[1].push_back(at);
      }
      if (!node.retains_grad_hooks().empty()) found[2].push_back(at);
    }
    return found;
  }

  py::dict leaves() const {
    py::dict leaves;
    for (size_t at = 0; at < nodes_.size(); ++at) {
      if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(nodes_[at].get())) {
        leaves[py::int_(at)] = leaf->variable;
      }
    }
    return leaves;
  }

  py::object node(size_t at) const {
    PyObject* object = torch::autograd::functionToPyObject(nodes_.at(at));
    if (!object) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(object);
  }

  std::optional<std::pair<int64_t, uint32_t>> find(const at::Tensor& tensor) const {
    const Edge edge = torch::autograd::impl::gradient_edge(tensor);
    const auto entry = numbers_.find(edge.function.get());
    if (entry == numbers_.end()) return std::nullopt;
    return std::pair(entry->second, edge.input_nr);
  }

  void release(const std::vector<size_t>& numbers) const {
    for (const size_t at : numbers) nodes_.at(at)->release_variables();
  }

 private:
  using Shape = c10::SmallVector<int64_t, 8>;

  // Nothing for a nested tensor, and for a size that is only a symbol.
  static std::optional<Shape> shape_of(const InputMetadata& metadata) {
    if (metadata.is_cpp_nested_tensor()) return std::nullopt;
    Shape shape;
    for (const auto& size : metadata.shape_as_dim_vector()) {
      const auto known = size.maybe_as_int();
      if (!known) return std::nullopt;
      shape.push_back(*known);
    }
    return shape;
  }

  static at::ScalarType dtype_of(const InputMetadata& metadata) {
    return c10::typeMetaToScalarType(metadata.dtype());
  }

  int64_t number(const NodePtr& node) {
    const auto [entry, is_new] = numbers_.try_emplace(node.get(), nodes_.size());
    if (is_new) {
      pending_.push_back(nodes_.size());
      nodes_.push_back(node);
    }
    return entry->second;
  }

  std::vector<NodePtr> nodes_;
  std::vector<size_t> pending_;
  std::unordered_map<const Node*, int64_t> numbers_;
  std::vector<std::pair<int64_t, uint32_t>> roots_;
};

}  // namespace gradwright
