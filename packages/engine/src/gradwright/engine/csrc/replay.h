// Runs a schedule's nodes one after another on the calling thread, with no queue and no graph task.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <chrono>

#include "schedule.h"

namespace gradwright {

// Lets Python's signal handlers run, and so Ctrl-C raise, while the GIL is released.
class SignalPoll {
 public:
  void operator()() {
    if (Clock::now() < next_) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    next_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Taking the GIL from a busy thread costs 5 ms, so it must be rare.
  static constexpr std::chrono::milliseconds kInterval{100};
  Clock::time_point next_ = Clock::now() + kInterval;
};

// The gradients that have reached each step so far.
class Inbox {
 public:
  explicit Inbox(const std::vector<Step>& steps) : steps_(steps), received_(steps.size()) {}

  void deliver(const std::vector<Destination>& destinations, variable_list&& gradients) {
    for (size_t i = 0; i < destinations.size(); ++i) {
      if (!destinations[i].wanted() || !gradients[i].defined()) continue;
      const auto [step, result] = destinations[i];
      at::Tensor& sum = received_by(step)[result];
      if (!sum.defined()) {
        sum = std::move(gradients[i]);
        continue;
      }
      // torch's buffer knows when it may add in place, and how to mix sparse with dense.
      torch::autograd::InputBuffer buffer(1);
      buffer.buffer[0] = std::move(sum);
      buffer.add(0, std::move(gradients[i]), std::nullopt, std::nullopt, steps_[step].node.get());
      sum = std::move(buffer.buffer[0]);
    }
  }

  // Hands over ownership, so that a gradient is freed as soon as its node has run.
  variable_list take(size_t step) { return std::move(received_by(step)); }

 private:
  variable_list& received_by(size_t step) {
    if (received_[step].empty()) received_[step].resize(steps_[step].node->num_inputs());
    return received_[step];
  }

  const std::vector<Step>& steps_;
  std::vector<variable_list> received_;
};

// Whether the dispatcher's autograd layer has work to do in the ops that the nodes call.
inline bool is_differentiated(bool create_graph) {
  return create_graph || torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

inline variable_list run_node(const Step& step, variable_list&& incoming, bool differentiated) {
  std::optional<at::AutoDispatchBelowAutograd> skip_autograd_layer;
  if (!differentiated) skip_autograd_layer.emplace();
  Node& node = *step.node;
  variable_list outgoing = node(std::move(incoming));
  // Drop what no input needs before validation sums it over broadcast axes.
  for (size_t i = 0; i < std::min(outgoing.size(), step.destinations.size()); ++i) {
    if (!step.destinations[i].wanted()) outgoing[i].reset();
  }
  torch::autograd::validate_outputs(node.next_edges(), outgoing, [&](const std::string& message) {
    return "Function " + node.name() + " returned an " + message;
  });
  return outgoing;
}

// Call without the GIL, and only if obstacles.h finds nothing in the way.
inline variable_list replay(const Schedule& schedule, variable_list cotangents, bool create_graph,
                            SignalPoll& poll_signals) {
  torch::autograd::validate_outputs(schedule.roots, cotangents,
                                    [](const std::string& message) { return message; });
  const at::AutoGradMode grad_mode(create_graph);
  const bool differentiated = is_differentiated(create_graph);
  Inbox inbox(schedule.steps);
  // Deliver a copy: while `cotangents` holds a reference, nothing is added to them in place.
  inbox.deliver(schedule.seeds, variable_list(cotangents));

  variable_list results(schedule.inputs.size());
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    const Step& step = schedule.steps[i];
    variable_list incoming = inbox.take(i);
    for (const Capture& capture : step.captures) results[capture.input] = incoming[capture.result];
    for (const auto& entry : step.node->retains_grad_hooks()) incoming = (*entry.second)(incoming);
    if (step.runs()) {
      inbox.deliver(step.destinations, run_node(step, std::move(incoming), differentiated));
    }
    if (i % 4 == 3) poll_signals();
  }
  return results;
}

}  // namespace gradwright
