// The nodes between some outputs and some inputs, in the order in which the engine would run them.
#pragma once

#include <limits>
#include <queue>
#include <unordered_map>

#include "engine_call.h"

namespace gradwright {

// Where a gradient goes: to one forward result of a later step, or nowhere if no input depends on
// it.
struct Destination {
  static constexpr size_t kNowhere = std::numeric_limits<size_t>::max();
  size_t step = kNowhere;
  uint32_t result = 0;

  bool wanted() const { return step != kNowhere; }
};

// The gradient of forward result number `result` is that of input number `input`.
struct Capture {
  uint32_t result;
  size_t input;
};

struct Step {
  NodePtr node;
  std::vector<Destination> destinations;  // One per next edge; empty if the node need not run.
  std::vector<Capture> captures;

  bool runs() const { return !destinations.empty(); }
};

// Every node at or above topological number `floor` that the roots reach, parents first. Among
// ready nodes the newest goes first, as in the engine, so that sums are rounded the same way.
inline std::vector<NodePtr> execution_order(const edge_list& roots, uint64_t floor) {
  const auto in_range = [floor](const Edge& edge) {
    return edge.is_valid() && edge.function->topological_nr() >= floor;
  };

  std::unordered_map<Node*, size_t> waiting_for;
  std::vector<Node*> unvisited;
  const auto count = [&](const edge_list& edges) {
    for (const Edge& edge : edges) {
      if (in_range(edge) && waiting_for[edge.function.get()]++ == 0) {
        unvisited.push_back(edge.function.get());
      }
    }
  };
  count(roots);
  while (!unvisited.empty()) {
    Node* node = unvisited.back();
    unvisited.pop_back();
    count(node->next_edges());
  }

  const auto older = [](const Edge* a, const Edge* b) {
    return a->function->sequence_nr() < b->function->sequence_nr();
  };
  std::priority_queue<const Edge*, std::vector<const Edge*>, decltype(older)> ready(older);
  const auto release = [&](const edge_list& edges) {
    for (const Edge& edge : edges) {
      if (in_range(edge) && --waiting_for[edge.function.get()] == 0) ready.push(&edge);
    }
  };
  std::vector<NodePtr> order;
  order.reserve(waiting_for.size());
  release(roots);
  while (!ready.empty()) {
    order.push_back(ready.top()->function);
    ready.pop();
    release(order.back()->next_edges());
  }
  return order;
}

// Immutable once built, so any number of threads may replay it at once. It owns its nodes.
struct Schedule {
  edge_list roots;
  edge_list inputs;
  std::vector<Destination> seeds;  // One per root.
  std::vector<Step> steps;

  Schedule(edge_list root_edges, edge_list input_edges)
      : roots(std::move(root_edges)), inputs(std::move(input_edges)) {
    std::unordered_map<Node*, std::vector<Capture>> captures;
    uint64_t floor = std::numeric_limits<uint64_t>::max();
    for (size_t i = 0; i < inputs.size(); ++i) {
      captures[inputs[i].function.get()].push_back({inputs[i].input_nr, i});
      floor = std::min(floor, inputs[i].function->topological_nr());
    }

    // Going from the leaves up, keep a node if it is an input's or feeds one that was kept.
    std::unordered_map<Node*, size_t> position;
    const auto is_kept = [&](const Edge& edge) { return position.count(edge.function.get()) > 0; };
    const std::vector<NodePtr> order = execution_order(roots, floor);
    for (auto node = order.rbegin(); node != order.rend(); ++node) {
      const edge_list& edges = (*node)->next_edges();
      if (captures.count(node->get()) > 0 || std::any_of(edges.begin(), edges.end(), is_kept)) {
        position.emplace(node->get(), position.size());
      }
    }

    const auto destinations_of = [&](const edge_list& edges) {
      std::vector<Destination> destinations(edges.size());
      for (size_t i = 0; i < edges.size(); ++i) {
        if (!is_kept(edges[i])) continue;
        const size_t from_end = position.at(edges[i].function.get());
        destinations[i] = {position.size() - 1 - from_end, edges[i].input_nr};
      }
      return destinations;
    };
    seeds = destinations_of(roots);
    steps.reserve(position.size());
    for (const NodePtr& node : order) {
      if (position.count(node.get()) == 0) continue;
      Step step{node, {}, {}};
      const edge_list& edges = node->next_edges();
      if (std::any_of(edges.begin(), edges.end(), is_kept)) {
        step.destinations = destinations_of(edges);
      }
      if (auto found = captures.find(node.get()); found != captures.end()) {
        step.captures = std::move(found->second);
      }
      steps.push_back(std::move(step));
    }
  }
};

}  // namespace gradwright
