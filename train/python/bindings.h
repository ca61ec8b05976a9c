#pragma once

// The parts of the extension module tapeformer._core. The package in tapeformer/ gives them their
// public names.

#include "nn/hooks.h"
#include "nn/own_keys.h"
#include "train/data/example.h"
#include "train/python/convert.h"
#include "train/python/listener.h"

namespace tapeformer::python {

using namespace nb::literals;

void bind_autograd(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_model(nb::module_& module);
void bind_objectives(nb::module_& module);
void bind_rewards(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_preview(nb::module_& module);
void bind_info(nb::module_& module);
void bind_libraries(nb::module_& module);

// From what _registry.own_keys gives, and back to a bool, an int, a float, a str or a Path.
std::vector<OwnKey> own_keys_of(nb::handle declared);
nb::object object_of(const OwnKey::Value& value);

// A row, as _cells.row_of takes it.
nb::list cells_of(const RowFields& fields);

// Whether this thread is running the code of an objective that is written in Python.
bool is_inside_objective();

// From a dict of functions by site, or None.
Hooks hooks_of(nb::handle functions);

}  // namespace tapeformer::python
