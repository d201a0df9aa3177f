// An extension built on the engine's headers. extension.py compiles and calls it.
#define AT_PER_OPERATOR_HEADERS  // Halves the build time.

#include <torch/csrc/Exceptions.h>

#include "plan.h"

// The eigenvalue of largest magnitude of the Jacobian of `output` by `input`, which must be
// symmetric, by power iteration. The loop runs without returning to Python.
double dominant_eigenvalue(const at::Tensor& output, const at::Tensor& input, int64_t steps) {
  const gradwright::Plan plan({output}, {input});
  at::Tensor vector = input.detach().clone().normal_();
  double eigenvalue = 0;
  for (int64_t step = 0; step < steps; ++step) {
    vector = vector.div(vector.norm());
    const at::Tensor image = plan.vjp({vector}, /*create_graph=*/false)[0];
    TORCH_CHECK(image.defined(), "the output does not depend on the input");
    eigenvalue = image.mul(vector).sum().item<double>();
    vector = image;
  }
  return eigenvalue;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("dominant_eigenvalue", torch::wrap_pybind_function(dominant_eigenvalue));
}
