// A schedule, and the choice at each call between replaying it and calling the engine.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "obstacles.h"
#include "replay.h"

namespace gradwright {

// The Jacobian with respect to one input, [m, *input.shape], written row by row.
class Rows {
 public:
  explicit Rows(int64_t count) : count_(count) {}

  void write(int64_t row, const at::Tensor& gradient) {
    if (!gradient.defined()) return;
    if (!rows_.defined()) {
      at::DimVector shape{count_};
      shape.append(gradient.sizes().begin(), gradient.sizes().end());
      rows_ = at::empty(shape, gradient.options().layout(at::kStrided));
    }
    zero_until(row);
    rows_.select(0, row).copy_(gradient.layout() == at::kStrided ? gradient : gradient.to_dense());
    written_ = row + 1;
  }

  // Undefined if no row had a gradient.
  at::Tensor finish() {
    if (rows_.defined()) zero_until(count_);
    return rows_;
  }

 private:
  void zero_until(int64_t row) {
    if (row > written_) rows_.slice(0, written_, row).zero_();
  }

  int64_t count_;
  int64_t written_ = 0;
  at::Tensor rows_;
};

inline int64_t numel_of(const Edge& edge) {
  int64_t numel = 1;
  for (const auto& size : metadata_of(edge).shape_as_dim_vector()) numel *= size.expect_int();
  return numel;
}

// A new tensor for every row, since a hook may keep its argument.
inline at::Tensor one_hot_for(const Edge& root, int64_t index) {
  const auto& metadata = metadata_of(root);
  at::Tensor cotangent = at::zeros_symint(metadata.shape_as_dim_vector(), metadata.options());
  cotangent.as_strided({}, {}, index).fill_(1);
  return cotangent;
}

class Plan {
 public:
  Plan(const variable_list& outputs, const variable_list& inputs)
      : schedule_(output_edges(outputs), input_edges(inputs)),
        graph_obstacle_(graph_obstacle(schedule_)),
        uses_accelerator_(any_off_cpu(outputs) || any_off_cpu(inputs)) {}

  Obstacle obstacle() const { return graph_obstacle_ ? graph_obstacle_ : call_obstacle(schedule_); }

  variable_list vjp(const std::vector<std::optional<at::Tensor>>& given, bool create_graph) const {
    const edge_list& roots = schedule_.roots;
    TORCH_CHECK_VALUE(given.size() == roots.size(), "expected one cotangent per output");
    variable_list cotangents;
    cotangents.reserve(roots.size());
    for (size_t i = 0; i < roots.size(); ++i) {
      cotangents.push_back(given[i] ? *given[i] : ones_for(roots[i]));
    }
    const bool replays = can_replay();
    const ContextForDeviceThreads context(uses_accelerator_);
    const py::gil_scoped_release no_gil;
    SignalPoll poll_signals;
    return run(schedule_, replays, std::move(cotangents), create_graph, poll_signals);
  }

  // The pass from one output alone.
  variable_list vjp_of(size_t output, const at::Tensor& cotangent) const {
    std::optional<Schedule> alone;
    const Edge& root = schedule_.roots.at(output);
    if (schedule_.roots.size() > 1) alone.emplace(edge_list{root}, schedule_.inputs);
    const bool replays = can_replay();
    const ContextForDeviceThreads context(uses_accelerator_);
    const py::gil_scoped_release no_gil;
    SignalPoll poll_signals;
    return run(alone ? *alone : schedule_, replays, {cotangent}, /*create_graph=*/false,
               poll_signals);
  }

  // The size of the largest gradient in a pass; nothing if passes must not be batched.
  std::optional<int64_t> elements_per_row() const {
    if (!allows_batching(schedule_, !graph_obstacle_)) return std::nullopt;
    int64_t largest = 0;
    for (const Edge& root : schedule_.roots) largest = std::max(largest, numel_of(root));
    for (const Step& step : schedule_.steps) {
      for (uint32_t i = 0; i < step.node->num_inputs(); ++i) {
        largest = std::max(largest, numel_of(Edge(step.node, i)));
      }
    }
    return largest;
  }

  variable_list jacobian() const {
    const edge_list& roots = schedule_.roots;
    int64_t row_count = 0;
    for (const Edge& root : roots) row_count += numel_of(root);
    const bool replays = can_replay();
    const ContextForDeviceThreads context(uses_accelerator_);
    const py::gil_scoped_release no_gil;
    const at::NoGradGuard no_grad;

    SignalPoll poll_signals;
    std::vector<Rows> jacobians(schedule_.inputs.size(), Rows(row_count));
    int64_t row = 0;
    for (const Edge& root : roots) {
      // Seeding the other outputs with zeros would waste time, and turn their infinities into NaN.
      std::optional<Schedule> alone;
      if (roots.size() > 1) alone.emplace(edge_list{root}, schedule_.inputs);
      for (int64_t index = 0, numel = numel_of(root); index < numel; ++index, ++row) {
        const variable_list gradients =
            run(alone ? *alone : schedule_, replays, {one_hot_for(root, index)},
                /*create_graph=*/false, poll_signals);
        for (size_t i = 0; i < gradients.size(); ++i) jacobians[i].write(row, gradients[i]);
        poll_signals();
      }
    }
    variable_list results;
    for (Rows& rows : jacobians) results.push_back(rows.finish());
    return results;
  }

 private:
  bool can_replay() const { return !graph_obstacle_ && !call_obstacle(schedule_); }

  static variable_list run(const Schedule& schedule, bool replays, variable_list cotangents,
                           bool create_graph, SignalPoll& poll_signals) {
    if (replays) return replay(schedule, std::move(cotangents), create_graph, poll_signals);
    return engine().execute(schedule.roots, cotangents, /*keep_graph=*/true, create_graph,
                            /*accumulate_grad=*/false, schedule.inputs);
  }

  const Schedule schedule_;
  const Obstacle graph_obstacle_;
  const bool uses_accelerator_;
};

}  // namespace gradwright
