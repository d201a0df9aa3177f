// The Python bindings, and the only translation unit: torch's headers take most of the build time,
// so they are parsed once.
//
// The Python layer gives the helpful error messages. The checks on this side keep memory safe.

// Without this, torch's headers declare every operator, which doubles the build time.
#define AT_PER_OPERATOR_HEADERS

#include <torch/csrc/Exceptions.h>

#include "plan.h"
#include "reader.h"

namespace gradwright {
namespace {

at::Tensor make_independent(const at::Tensor& tensor, bool requires_grad) {
  return tensor.detach().requires_grad_(requires_grad);
}

at::Tensor drop_variable(const at::Tensor& tensor) {
  at::Tensor bare = tensor.detach();
  // A subclass may answer detach() with a tensor that is in use elsewhere.
  if (bare.use_count() == 1) bare.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  return bare;
}

using Cotangents = std::vector<std::optional<at::Tensor>>;

std::unique_ptr<Plan> make_plan(const variable_list& outputs, const variable_list& inputs) {
  return std::make_unique<Plan>(outputs, inputs);
}

variable_list vjp(const Plan& plan, const Cotangents& cotangents, bool create_graph) {
  return plan.vjp(cotangents, create_graph);
}

// vmap loops over an op that it cannot batch, and warns. That still beats looping over the whole
// pass, and the caller did not ask for vmap. Unlike Python's filters, a handler is per thread.
class WithoutVmapWarning : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().rfind("There is a performance drop", 0) != 0) outer_->process(warning);
  }

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
};

variable_list vjp_of(const Plan& plan, size_t output, const at::Tensor& cotangent) {
  WithoutVmapWarning handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  return plan.vjp_of(output, cotangent);
}

variable_list jacobian(const Plan& plan) { return plan.jacobian(); }

}  // namespace
}  // namespace gradwright

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace gradwright;
  // Turns torch's exceptions and warnings into the Python ones that torch itself would give.
  using torch::wrap_pybind_function;

  module.def("grad", wrap_pybind_function(gradwright::grad));
  module.def("make_independent", wrap_pybind_function(make_independent));
  module.def("drop_variable", wrap_pybind_function(drop_variable));
  module.def("make_plan", wrap_pybind_function(make_plan));
  py::class_<Description>(module, "Description", py::module_local())
      .def(py::init<const variable_list&>())
      .def("key", &Description::key)
      .def("roots", &Description::roots)
      .def("structure", &Description::structure)
      .def("hooks", &Description::hooks)
      .def("leaves", &Description::leaves)
      .def("node", &Description::node)
      .def("find", &Description::find)
      .def("release", &Description::release);
  py::class_<Plan>(module, "Plan", py::module_local())
      .def("obstacle", &Plan::obstacle)
      .def("vjp", wrap_pybind_function(vjp))
      .def("vjp_of", wrap_pybind_function(vjp_of))
      .def("elements_per_row", &Plan::elements_per_row)
      .def("jacobian", wrap_pybind_function(jacobian));
}
