// Parameters, layers, optimizers, and blocks written in Python.

#include <algorithm>
#include <atomic>
#include <cmath>

#include "autograd/tape.h"
#include "autograd/tape_internals.h"
#include "core/check.h"
#include "core/random.h"
#include "nn/block.h"
#include "nn/token_mixing.h"
#include "train/config/config_keys.h"
#include "train/config/own_key_table.h"
#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

// What a block is made from: the model's settings, and the block's place in its stack.
struct LayerConfig {
  ModelConfig model;
  BlockOptions block;
};

// A block in Python is only forward(x). Its layers find the mask, the cache and the hooks here.
class RunningPass {
 public:
  RunningPass(const Pass& running, const Shape& input)
      : pass(running), shape(input), outer_(std::exchange(innermost(), this)) {}
  ~RunningPass() { innermost() = outer_; }
  RunningPass(const RunningPass&) = delete;
  RunningPass& operator=(const RunningPass&) = delete;

  static const RunningPass*& innermost() {
    thread_local const RunningPass* running = nullptr;
    return running;
  }

  const Pass& pass;
  const Shape shape;  // it starts with the batch and the length

 private:
  const RunningPass* outer_;
};

// Any of the library's layers, once it has declared its parameters.
struct Layer {
  SublayerFunction run;
  bool causal = false;  // outside a model, which would give the mask

  Var operator()(const Var& x) const {
    const RunningPass* running = RunningPass::innermost();
    return running != nullptr ? run(x, running->pass) : run(x, {.mask = {.causal = causal}});
  }
};

// A Residual or a Block.
struct StreamLayer {
  BlockFunction run;
  ModelConfig config;
  std::shared_ptr<std::atomic<int32_t>> calls = std::make_shared<std::atomic<int32_t>>();

  Stream operator()(const Stream& x) const {
    if (const RunningPass* running = RunningPass::innermost()) return run(x, running->pass);
    // Outside a model, each taped call draws new dropout masks.
    Pass pass{.mask = {.causal = config.family != Family::kEncoder}};
    std::vector<int32_t> keys(2 * x.shape()[0]);
    for (int32_t& key : keys) key = ++*calls;
    if (open_tape_of_thread() != nullptr)
      pass.dropout_keys = Tensor::from_ints({x.shape()[0], 2}, keys);
    return run(x, pass);
  }
};

// A plain Var has lost the earlier parts of the stream, which Attention Residuals read.
void check_takes_plain_stream(const ModelConfig& config) {
  if (config.residual != ResidualKind::kAttention) return;
  refuse(
      "under model.residual: attention, a block must hand x straight from one Residual to the "
      "next, "
      "and return what the last one gives");
}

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
    if (RunningPass::innermost() != nullptr || open_tape_of_thread() == nullptr)
      return layer(x, pass.dropout_keys);
    const Var row = reshape(x, {1, x.shape().elements()});
    return reshape(layer(row, Tensor::from_ints({1, 2}, {++*calls, 0})), x.shape());
  }};
}

// A Python module as a sub-layer. Unless it has a hook site for its output, it gets one.
Layer python_sublayer(const Module& parent, const std::string& name, nb::handle layer,
                      bool has_output_site) {
  return {[at = Module(parent, name), held = SharedPyObject(layer), has_output_site](
              const Var& x, const Pass& pass) {
    const RunningPass running(pass, x.shape());
    Var y;
    {
      const nb::gil_scoped_acquire locked;
      const nb::object result =
          PythonListener::call_within_step(held.get(), nb::cast(x, nb::rv_policy::copy));
      if (!nb::try_cast(result, y) || y.shape() != x.shape())
        refuse("the forward method of {} must return a Var of {}, like its input", at.name(),
               x.shape());
    }
    return has_output_site ? y : pass.hook(at, Site::kOutput, y);
  }};
}

// `make` takes a Scope and a name, and returns a Layer. It may be None.
SublayerMaker maker_of(nb::handle make) {
  if (make.is_none()) return {};
  return [make](const Module& parent, std::string_view name) {
    return nb::cast<Layer>(make(Module(parent), std::string(name))).run;
  };
}

StreamLayer residual_layer(const Module& parent, const std::string& name, const LayerConfig& config,
                           int64_t place, nb::handle make) {
  check(!make.is_none(), "a Residual needs a sub-layer");
  const Residual wrap(parent, name, config.model, config.block, place);
  return {[wrap, layer = maker_of(make)(parent, name)](Stream x, const Pass& pass) {
            return wrap(
                std::move(x), [&](const Var& h) { return layer(h, pass); }, pass);
          },
          config.model};
}

void bind_streams(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Stream>(module, "Stream")
      .def("value", [](Stream& x) { return x.value(); })
      .def("parts", &Stream::parts)
      .def_static("of", [](const std::vector<Var>& parts) { return Stream(parts); });
  nb::class_<StreamLayer>(module, "StreamLayer")
      .def("on_stream", &StreamLayer::operator(), unlocked)
      .def("on_var", released(+[](const StreamLayer* layer, const Var& x) {
             check_takes_plain_stream(layer->config);
             check(x.shape().rank() == 3, "expected [batch, length, width], but got {}", x.shape());
             return Var((*layer)(Stream(cast(x, DType::kF32))).value());
           }));
}

// In a block, attention takes the model's mask, and has its hook sites under the module `at`.
Var attend_in_pass(const Module* at, const Operand& queries, const Operand& keys,
                   const Operand& values, std::optional<bool> causal, std::optional<float> scale,
                   int64_t window, nb::handle mask, float cap, bool keys_are_tokens) {
  const Var q = var_of(queries), k = var_of(keys), v = var_of(values), more = mask_of(mask);
  const nb::gil_scoped_release unlocked;
  if (const RunningPass* running = RunningPass::innermost(); running != nullptr && at != nullptr) {
    if (keys_are_tokens)
      return attend(*at, q, k, v, running->pass, {causal, scale, window, more, cap});
    Pass unmasked = running->pass;
    unmasked.mask = {};
    return attend(*at, q, k, v, unmasked, {causal, scale, window, more, cap});
  }
  return attention(q, k, v,
                   {scale.value_or(1 / std::sqrt(static_cast<float>(q.value().columns()))),
                    {.causal = causal.value_or(false), .window = window},
                    more,
                    cap});
}

const RunningPass& running_pass() {
  const RunningPass* running = RunningPass::innermost();
  check(running != nullptr,
        "the ids, the positions and the masks exist only in the forward method of a block");
  return *running;
}

template <Var (*kRead)(const Pass&, int64_t, int64_t)>
Var read_from_pass() {
  const RunningPass& running = running_pass();
  return kRead(running.pass, running.shape[0], running.shape[1]);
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
              bool drawn, float scale, bool lazy) {
             const Shape shape(sizes);
             return parent.declare(
                 {.name = name,
                  .shape = shape,
                  .group = choice_of<ParameterGroup>("group", group,
                                                     {"matrix", "embedding", "head", "vector"}),
                  .parts = {{shape[0], Init{drawn ? Init::kNormal : Init::kConstant, scale}}},
                  .lazy = lazy});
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
      .def(
          "norm",
          [](const Module& parent, Name name, const LayerConfig& config,
             std::optional<int64_t> width) {
            if (width.value_or(1) < 1) refuse("a norm's width is at least 1, and not {}", *width);
            const LayerNorm layer(parent, name, config.model, width);
            return Layer{[layer](const Var& x, const Pass&) { return layer(x); }};
          },
          "name"_a, "config"_a, "width"_a.none())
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
      .def("experts",
           [](const Module& parent, Name name, const LayerConfig& config) {
             const Experts layer(parent, name, config.model, config.block);
             return Layer{[layer, width = config.model.width](const Var& x, const Pass& pass) {
               check_stream(x, width, "Experts");
               return layer(x, pass);
             }};
           })
      .def("rope",
           [](const Module&, Name, const LayerConfig& config) {
             return Layer{Rope(config.model, config.block)};
           })
      .def("cache", [](const Module& parent, Name name) { return Layer{Cache(parent, name)}; })
      .def("dropout", dropout_layer)
      .def("sublayer", python_sublayer)
      .def("residual", residual_layer, "name"_a, "config"_a, "place"_a, "make"_a.none())
      .def(
          "block",
          [](const Module& parent, Name name, const LayerConfig& config, nb::handle attention,
             nb::handle ffn) {
            return StreamLayer{Block(parent, name, config.model, config.block,
                                     {maker_of(attention), maker_of(ffn)}),
                               config.model};
          },
          "name"_a, "config"_a, "attention"_a.none(), "ffn"_a.none());
}

void bind_layer_config(nb::module_& module) {
  nb::class_<LayerConfig>(module, "LayerConfig")
      .def(
          "__init__",
          [](LayerConfig* self, nb::handle settings, const LayerConfig* base) {
            Config config;
            if (base != nullptr) config.model = base->model;
            if (base == nullptr || nb::len(settings) > 0) {
              apply_settings(settings_of(settings), config);
              config.model.validate();
            }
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
      .def("own_keys",
           [](const LayerConfig& own) {
             nb::dict values;
             for (const auto& [name, value] : own.model.keys)
               values[name.c_str()] = object_of(value);
             return values;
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
            if (config.train.qk_clip > 0)
              refuse("qk_clip needs the scores of the forward pass, so only a run applies it");
            new (self) Optimizer(parameters, config.optimizer);
          },
          nb::keep_alive<1, 2>())
      .def(
          "step", [](Optimizer& optimizer, double factor) { return optimizer.step(factor).item(); },
          unlocked);
}

// One layer's block. A block with a Residual takes a Stream, and any other a Var.
struct PythonBlock {
  std::string name;
  ModelConfig config;
  SharedPyObject forward;
  bool takes_stream, obeys_first_only;

  Stream operator()(Stream x, const Pass& pass) const {
    if (pass.first_only && !obeys_first_only) {
      Pass every_position = pass;
      every_position.first_only = false;
      return (*this)(std::move(x), every_position);
    }
    if (!takes_stream) x.value();
    const Shape shape = x.shape();
    const RunningPass running(pass, shape);
    const nb::gil_scoped_acquire locked;
    const nb::object result = PythonListener::call_within_step(
        forward.get(),
        takes_stream ? nb::cast(x, nb::rv_policy::copy) : nb::cast(x.value(), nb::rv_policy::copy));
    if (nb::isinstance<Stream>(result)) return nb::cast<Stream>(result);
    if (takes_stream) check_takes_plain_stream(config);
    const bool is_widened = takes_stream && config.stream_count() > 1;
    const Shape wanted = is_widened ? shape.with(2, config.stream_count() * config.width) : shape;
    if (!nb::isinstance<Var>(result) || nb::cast<Var>(result).shape() != wanted)
      refuse("the forward method of the block '{}' must return a Var of {}, like its input", name,
             wanted);
    return Stream(cast(nb::cast<Var>(result), DType::kF32));
  }
};

// make(scope, config) declares a block's parameters, and returns the last three fields above.
void register_python_block(const std::string& name, nb::handle make, nb::handle keys, bool cache) {
  const BlockTraits traits{.keys = own_keys_of(keys), .cache = cache, .first_only = true};
  check_own_key_names(KeyOwner::kBlock, name, traits.keys);
  register_block(
      name,
      [name, maker = SharedPyObject(make)](const Module& parent, std::string_view own_name,
                                           const ModelConfig& config,
                                           const BlockOptions& options) -> BlockFunction {
        const nb::gil_scoped_acquire locked;
        const nb::object made = maker.get()(Module(parent, own_name), LayerConfig{config, options});
        return PythonBlock{name, config, SharedPyObject(nb::object(made[0])),
                           nb::cast<bool>(made[1]), nb::cast<bool>(made[2])};
      },
      traits);
}

}  // namespace

std::vector<OwnKey> own_keys_of(nb::handle declared) {
  std::vector<OwnKey> keys;
  for (const nb::handle key : declared) {
    const nb::object value = key[1];
    OwnKey& added = keys.emplace_back(OwnKey{utf8_of(key[0]), false, nb::cast<bool>(key[2])});
    if (nb::isinstance<nb::bool_>(value)) {
      added.default_value = nb::cast<bool>(value);
    } else if (int64_t whole = 0; nb::isinstance<nb::int_>(value)) {
      if (!nb::try_cast(value, whole)) refuse("the default of the key {} is too large", added.name);
      added.default_value = whole;
    } else if (nb::isinstance<nb::float_>(value)) {
      added.default_value = nb::cast<double>(value);
    } else if (nb::isinstance<nb::str>(value)) {
      added.default_value = utf8_of(value);
    } else {
      added.default_value =
          added.required ? std::filesystem::path() : nb::cast<std::filesystem::path>(value);
    }
  }
  return keys;
}

nb::object object_of(const OwnKey::Value& value) { return nb::cast(value); }

void bind_layers(nb::module_& module) {
  bind_parameters(module);
  bind_layer_config(module);
  bind_streams(module);
  bind_scope(module);
  module.def("attention_in_pass", attend_in_pass, "at"_a.none(), "queries"_a, "keys"_a, "values"_a,
             "causal"_a.none(), "scale"_a.none(), "window"_a, "mask"_a.none(), "cap"_a,
             "keys_are_tokens"_a);
  module.def("token_positions", read_from_pass<token_positions>)
      .def("token_ids", [] { return Var(running_pass().pass.ids); })
      .def("token_mask", read_from_pass<token_mask>)
      .def("attention_mask", read_from_pass<attention_mask>);
  module.def("register_block", register_python_block).def("note_key_read", note_key_read);
  module.def("declare_version",
             [](bool of_block, const std::string& name, const std::string& version) {
               declare_version(of_block ? KeyOwner::kBlock : KeyOwner::kObjective, name, version);
             });
}

}  // namespace tapeformer::python
