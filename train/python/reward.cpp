// Rewards written in Python.

#include <nanobind/stl/map.h>

#include "train/python/bindings.h"
#include "train/tasks/kinds.h"
#include "train/tasks/rewards.h"

namespace tapeformer::python {
namespace {

// `call` is _rewards._call, with the user's functions bound.
void register_python_reward(const std::string& name, nb::handle call, const std::string& version) {
  const auto score = [function = SharedPyObject(call)](const Task& task, Step& step,
                                                       std::span<const Answer> answers) {
    const Config& config = task.setup().config;
    const nb::gil_scoped_acquire locked;
    nb::list given;
    for (const Answer& answer : answers) {
      const RowFields row = answer.example.fields ? *answer.example.fields : RowFields();
      given.append(nb::make_tuple(cells_of(row), text_of(answer.text), answer.ids));
    }
    const nb::object result = PythonListener::call_within_step(
        function.get(), given, nb::cast(config.data.roles), step.number, config.train.steps);
    for (const auto& [part, sum] :
         nb::cast<std::map<std::string, std::pair<double, double>>>(result[1]))
      step.metrics[part] += {sum.first, sum.second};
    return nb::cast<std::vector<float>>(result[0]);
  };
  register_reward(name, {.score = score, .version = version});
}

}  // namespace

nb::list cells_of(const RowFields& fields) {
  nb::list cells;
  for (const auto& [name, field] : fields) {
    cells.append(nb::make_tuple(text_of(name), text_of(field.text), field.is_json,
                                field.number.has_value()));
  }
  return cells;
}

void bind_rewards(nb::module_& module) { module.def("register_reward", register_python_reward); }

}  // namespace tapeformer::python
