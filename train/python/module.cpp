#include "train/lab/spawn.h"
#include "train/python/bindings.h"
#include "train/tapeformer.h"

namespace tapeformer::python {
namespace {

void bind_errors(nb::module_& module) {
  const auto make = [&](const char* name, const char* doc, nb::handle bases) {
    const std::string full = std::string("tapeformer.") + name;
    PyObject* type = PyErr_NewExceptionWithDoc(full.c_str(), doc, bases.ptr(), nullptr);
    module.attr(name) = nb::handle(type);
    return type;
  };
  static PyObject* const error =
      make("Error", "Anything that the engine refuses or cannot do.", PyExc_RuntimeError);
  static PyObject* const input_error =
      make("InputError", "A mistake in a config, in data or in a model's input.",
           nb::make_tuple(nb::handle(error), nb::handle(PyExc_ValueError)));
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InputError& cause) {
      PyErr_SetObject(input_error, text_of(cause.what()).ptr());
    } catch (const Error& cause) {
      PyErr_SetObject(error, text_of(cause.what()).ptr());
    }
  });
}

std::vector<std::string> words_of(const std::vector<nb::bytes>& given) {
  std::vector<std::string> words;
  words.reserve(given.size());
  for (const nb::bytes& word : given) words.emplace_back(word.c_str(), word.size());
  return words;
}

void bind_program(nb::module_& module) {
  module.def("add_config_folder", add_config_folder);
  module.def("run_program",
             [](const std::vector<nb::bytes>& arguments, const std::vector<nb::bytes>& command) {
               own_command() = words_of(command);
               std::vector<std::string> words = words_of(arguments);
               std::vector<char*> argv;
               argv.reserve(words.size());
               for (std::string& word : words) argv.push_back(word.data());
               const nb::gil_scoped_release unlocked;
               return run_program(static_cast<int>(argv.size()), argv.data());
             });
}

}  // namespace
}  // namespace tapeformer::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tapeformer::python;
  nb::set_leak_warnings(false);  // registered blocks last as long as the process
  module.attr("version") = TAPEFORMER_VERSION;
  bind_errors(module);
  bind_autograd(module);
  bind_ops(module);
  bind_layers(module);
  bind_model(module);
  bind_objectives(module);
  bind_rewards(module);
  bind_runs(module);
  bind_preview(module);
  bind_info(module);
  bind_libraries(module);
  bind_program(module);
}
