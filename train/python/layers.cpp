// Parameters, layers, optimizers, and blocks written in Python.

#include <algorithm>
#include <atomic>

#include "autograd/tape.h"
#include "autograd/tape_internals.h"
#include "core/check.h"
#include "core/random.h"
#include "nn/block.h"
#include "train/config/config_keys.h"
#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

// What a block is made from: the model's settings, and the block's place in its stack.
struct LayerConfig {
  ModelConfig model;
  BlockOptions block;
};

// A block in Python is only forward(x). Its layers find the mask and the hooks here.
thread_local const Pass* running_pass = nullptr;

class RunningPass {
 public:
  explicit RunningPass(const Pass& pass) : outer_(std::exchange(running_pass, &pass)) {}
  ~RunningPass() { running_pass = outer_; }
  RunningPass(const RunningPass&) = delete;
  RunningPass& operator=(const RunningPass&) = delete;

 private:
  const Pass* outer_;
};

// Any of the library's layers, once it has declared its parameters.
struct Layer {
  std::function<Var(const Var&, const Pass&)> run;
  bool causal = false;  // outside a model, which would give the mask

  Var operator()(const Var& x) const {
    return running_pass != nullptr ? run(x, *running_pass) : run(x, {.mask = {.causal = causal}});
  }
};

void check_stream(const Var& x, int64_t width, const std::string& name) {
  check(x.shape().rank() == 3 && x.shape()[2] == width,
        "{}: expected [batch, length, {}], but got {}", name, width, x.shape());
}

template <typename T>
T choice_of(const std::string& key, const std::string& word,
            const std::vector<std::string>& names) {
  try {
    return static_cast<T>(choice_index(names).read({{word}}));
  } catch (const InputError& error) {
    refuse("{}: {}", key, error.what());
  }
}

// Outside a model, each taped call draws a new mask.
Layer dropout_layer(const Module& parent, const std::string& name, double rate) {
  const auto calls = std::make_shared<std::atomic<int32_t>>();
  return {[layer = Dropout(parent, name, rate), calls](const Var& x, const Pass& pass) {
    if (running_pass != nullptr || open_tape_of_thread() == nullptr)
      return layer(x, pass.dropout_keys);
    const Var row = reshape(x, {1, x.shape().elements()});
    return reshape(layer(row, Tensor::from_ints({1, 2}, {++*calls, 0})), x.shape());
  }};
}

// A Scope is a Module, and lasts only while the package declares a block or a network in it.
void bind_scope(nb::module_& module) {
  using Name = const std::string&;
  nb::class_<Layer>(module, "Layer")
      .def("__call__", released(+[](const Layer* layer, const Var& x) { return (*layer)(x); }));
  nb::class_<Parameter>(module, "Parameter").def_prop_ro("var", [](const Parameter& own) {
    return own.var();
  });
  nb::class_<Module>(module, "Scope")
      .def(nb::init<Parameters&>(), nb::keep_alive<1, 2>())
      .def("child", [](const Module& parent, Name name) { return Module(parent, name); })
      .def("parameter",
           [](const Module& parent, Name name, const std::vector<int64_t>& sizes, Name group,
              bool drawn, float scale) {
             return parent.declare(name, Shape(sizes),
                                   choice_of<ParameterGroup>(
                                       "group", group, {"matrix", "embedding", "head", "vector"}),
                                   Init{drawn ? Init::kNormal : Init::kConstant, scale});
           })
      .def("linear",
           [](const Module& parent, Name name, int64_t inputs, int64_t outputs, bool bias,
              Name init, float gain) {
             const auto scheme =
                 choice_of<InitScheme>("init", init, {"gpt2", "normal", "xavier", "fan_in"});
             const Linear layer(parent, name, inputs, std::vector<Linear::Part>{{outputs, gain}},
                                {bias, scheme});
             return Layer{[layer](const Var& x, const Pass&) { return layer(x); }};
           })
      .def("norm",
           [](const Module& parent, Name name, const LayerConfig& config) {
             const LayerNorm layer(parent, name, config.model);
             return Layer{[layer](const Var& x, const Pass&) { return layer(x); }};
           })
      .def("attention",
           [](const Module& parent, Name name, const LayerConfig& config, bool cross, bool causal) {
             const Attention layer(parent, name, config.model, config.block,
                                   cross ? Attention::kMemory : Attention::kSelf);
             return Layer{
                 [layer, cross, width = config.model.width](const Var& x, const Pass& pass) {
                   check_stream(x, width, "Attention");
                   check(!cross || pass.memory,
                         "cross-attention works only in the decoder of an encoder-decoder");
                   return layer(x, pass);
                 },
                 causal};
           })
      .def("feed_forward",
           [](const Module& parent, Name name, const LayerConfig& config) {
             const FeedForward layer(parent, name, config.model, config.block);
             return Layer{layer};
           })
      .def("dropout", dropout_layer);
}

void bind_layer_config(nb::module_& module) {
  nb::class_<LayerConfig>(module, "LayerConfig")
      .def(
          "__init__",
          [](LayerConfig* self, nb::handle settings, const LayerConfig* base) {
            Config config;
            if (base != nullptr) config.model = base->model;
            apply_settings(settings_of(settings), config);
            config.model.validate();
            new (self) LayerConfig{config.model, base != nullptr ? base->block : BlockOptions()};
          },
          "settings"_a, "base"_a.none())
      .def("yaml",
           [](const LayerConfig& own) {
             Config config;
             ModelConfig& model = config.model = own.model;
             model.ffn_width = model.inner_width();
             model.head_size = own.model.head_layout().size;
             model.kv_heads = own.model.head_layout().keys;
             return to_yaml(config);
           })
      .def_prop_ro("layer", [](const LayerConfig& own) { return own.block.layer; })
      .def_prop_ro("cross_attention",
                   [](const LayerConfig& own) { return own.block.cross_attention; })
      .def_prop_ro("output_gain", [](const LayerConfig& own) {
        return own.block.output_gain * own.block.branch_gain;
      });
}

void bind_parameters(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Parameters>(module, "Parameters")
      .def(nb::init<>())
      .def("initialize", &Parameters::initialize, unlocked)
      .def("clear_gradients", &Parameters::clear_gradients)
      .def("variables", [](const Parameters& parameters) {
        std::vector<std::pair<std::string, Var>> named;
        for (const Parameter& parameter : parameters.all())
          named.emplace_back(parameter.spec().name, parameter.var());
        return named;
      });
  module.def("assign", [](const Var& parameter, const Var& values) {
    check(parameter.shape() == values.shape(), "assign: the shapes differ");
    std::ranges::copy(values.value().floats(), parameter.value().mutable_floats().begin());
  });
  nb::class_<Optimizer>(module, "Optimizer")
      .def(
          "__init__",
          [](Optimizer* self, Parameters& parameters, nb::handle settings) {
            Config config;
            apply_settings(settings_of(settings), config);
            if (parameters.trainable_size() == 0) refuse("there is no parameter to optimize");
            new (self) Optimizer(parameters, config.optimizer);
          },
          nb::keep_alive<1, 2>())
      .def(
          "step", [](Optimizer& optimizer, double factor) { return optimizer.step(factor).item(); },
          unlocked);
}

// make(scope, config) declares a block's parameters, and returns the block.
void register_python_block(const std::string& name, nb::handle make) {
  register_block(
      name,
      [name, maker = SharedPyObject(make)](const Module& parent, std::string_view own_name,
                                           const ModelConfig& config,
                                           const BlockOptions& options) -> BlockFunction {
        const nb::gil_scoped_acquire locked;
        const SharedPyObject block(
            maker.get()(Module(parent, own_name), LayerConfig{config, options}));
        return [name, block](Stream x, const Pass& pass) {
          const Var input = x.value();
          const RunningPass running(pass);
          const nb::gil_scoped_acquire locked_again;
          const nb::object result =
              PythonListener::call_within_step(block.get(), nb::cast(input, nb::rv_policy::copy));
          if (!nb::isinstance<Var>(result) || nb::cast<Var>(result).shape() != input.shape())
            refuse("the forward method of the block '{}' must return a Var of {}, like its input",
                   name, input.shape());
          return Stream(cast(nb::cast<Var>(result), DType::kF32));
        };
      });
}

}  // namespace

void bind_layers(nb::module_& module) {
  bind_parameters(module);
  bind_layer_config(module);
  bind_scope(module);
  module.def("register_block", register_python_block);
}

}  // namespace tapeformer::python
