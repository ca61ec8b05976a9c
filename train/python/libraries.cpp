#include "train/python/bindings.h"

namespace tapeformer::python {

void bind_libraries(nb::module_& /*module*/) {}

}  // namespace tapeformer::python
