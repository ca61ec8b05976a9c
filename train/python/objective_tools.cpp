// The examples, batches and models that an objective in Python works with.

#include <nanobind/stl/map.h>

#include "train/config/config_keys.h"
#include "train/engine/initial_model.h"
#include "train/formats/stored_model.h"
#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/python/objective_call.h"

namespace tapeformer::python {
namespace {

// Any other model is a constant inside an objective, and must read the run's ids as the run does.
ConstantModel as_other(const Model& model) {
  const ObjectiveCall& call = current_call("Chunk.logits");
  if (model.compute().device != current_device())
    refuse(
        "the other model is on another device than the run. Load it with the run's train.device");
  const Tokenizer &own = call.task->tokenizer(), &other = model.stored().text_tokenizer();
  for (const Tokenizer& known : *call.alike) {
    if (&known.tables() == &other.tables()) return {&model.transformer()};
  }
  if (const std::string difference = token_difference(own, other); !difference.empty())
    refuse("{}. Set data.tokenizer to the other model's tokenizer, or init_from", difference);
  call.alike->push_back(other);
  return {&model.transformer()};
}

using AnyModel = std::variant<const Model*, const Lent<RunModel>*>;

// The log-probabilities of the batch's targets, or else all its logits.
Var run_on_batch(const AnyModel& model, OwnedBatch& batch, bool of_targets) {
  const auto learning = [&](const Transformer& network) {
    const Batch pass = batch.next_pass(network);
    return of_targets ? log_probs(network, pass) : network(pass.input);
  };
  const auto constant = [&](const ConstantModel& network) {
    const Batch pass = batch.plain(*network.model);
    return of_targets ? log_probs(network, pass) : constant_logits(network, pass);
  };
  if (const auto* lent = std::get_if<1>(&model)) {
    const RunModel& own = (*lent)->get();
    return own.learns() ? learning(*own.network.model) : constant(own.network);
  }
  const Model& loaded = *std::get<0>(model);
  check_has_head(loaded.stored());
  if (is_inside_objective()) return constant(as_other(loaded));
  const UseCompute in_use(loaded.compute());
  return learning(loaded.transformer());
}

Ids ints_in(const Tensor& tensor) { return {tensor.ints().begin(), tensor.ints().end()}; }

// The package reads these as arrays.
nb::bytes bytes_of_ids(const Ids& ids) {
  return nb::bytes(ids.data(), ids.size() * sizeof(int32_t));
}

void bind_examples(nb::module_& module) {
  using Values = std::map<std::string, std::vector<double>>;
  nb::class_<Example>(module, "Example")
      .def("__init__",
           [](Example* self, const Integers& tokens, const Integers& targets,
              const Integers& source, int32_t prefix, const Values& values) {
             Example example{.tokens = ids_of(tokens),
                             .targets = ids_of(targets),
                             .source = ids_of(source),
                             .prefix = prefix,
                             .values = values};
             if (example.tokens.empty() || example.tokens.size() != example.targets.size()) {
               refuse("an Example needs tokens, and one target for each, but has {} and {}",
                      example.tokens.size(), example.targets.size());
             }
             new (self) Example(std::move(example));
           })
      .def_ro("tokens", &Example::tokens)
      .def_ro("targets", &Example::targets)
      .def_ro("source", &Example::source)
      .def_ro("prefix", &Example::prefix);
  nb::class_<OwnedBatch>(module, "Batch")
      .def(nb::init<std::vector<Example>>())
      .def("rows", [](const OwnedBatch& own) { return own.batch().examples.size(); })
      .def(
          "tokens",
          [](const OwnedBatch& own) { return bytes_of_ids(ints_in(own.batch().input.tokens.ids)); })
      .def("lengths",
           [](const OwnedBatch& own) {
             return bytes_of_ids(ints_in(own.batch().input.tokens.lengths));
           })
      .def("targets", [](const OwnedBatch& own) { return bytes_of_ids(own.batch().targets); })
      .def("cells",
           [](const OwnedBatch& own) {
             nb::list rows;
             for (const Example& example : own.batch().examples)
               rows.append(cells_of(example.fields ? *example.fields : RowFields()));
             return rows;
           })
      .def("values", [](const OwnedBatch& own) {
        std::vector<Values> all;
        for (const Example& example : own.batch().examples) all.push_back(example.values);
        return all;
      });
  module.def("objective_encode",
             [](nb::handle text) { return current_call("encode").task->encode(utf8_of(text)); });
  module.def("objective_question", [](nb::handle prompt, bool is_json) {
    return current_call("question").task->question({{"prompt", {utf8_of(prompt), is_json}}});
  });
  module.def("objective_stop", [](nb::handle reason, int64_t steps_in_a_row) {
    current_call("stop").task->stop_run(utf8_of(reason), steps_in_a_row);
  });
  module.def("objective_answer",
             [](nb::handle prompt, bool prompt_is_json, nb::handle text, bool text_is_json) {
               return current_call("answer").task->answer(Field{utf8_of(prompt), prompt_is_json},
                                                          {utf8_of(text), text_is_json});
             });
}

// Each rank has rows of its own in a loss, so there is nothing to share.
std::vector<Answer> sample_in_loss(const Lent<RunModel>& model, const OwnedBatch& prompts,
                                   int64_t count, int64_t tokens, double temperature, int64_t top_k,
                                   double top_p) {
  const ConstantModel& network = model.get().network;
  const std::shared_ptr<ObjectiveCall> call = running_call.lock();
  std::optional<NoAdapters> plain;
  if (network.without_adapters) plain.emplace();
  return call->task->sample(*network.model, {.random = call->random.fork(call->samplings++)},
                            prompts.batch().examples, {count, tokens, {temperature, top_k, top_p}});
}

void bind_lent(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  using LentModel = Lent<RunModel>;
  const auto task_of_model = [](const LentModel& model) -> const Task& {
    model.get();
    return *running_call.lock()->task;
  };
  nb::class_<Answer>(module, "Answer")
      .def_ro("example", &Answer::example)
      .def_ro("ids", &Answer::ids)
      .def_ro("text", &Answer::text)
      .def_ro("ended", &Answer::ended);
  nb::class_<LentModel>(module, "RunModel")
      .def("sample", sample_in_loss, unlocked)
      .def(
          "initial",
          [](const LentModel& model) {
            return model.get().learns() ? LentModel({model.get().initial()}) : model;
          },
          unlocked)
      .def("yaml",
           [=](const LentModel& model) { return to_yaml(task_of_model(model).setup().config); })
      .def("encode",
           [=](const LentModel& model, nb::handle text) {
             const Task& task = task_of_model(model);
             return task.framed(task.encode(utf8_of(text)));
           })
      .def("decode", [=](const LentModel& model, const Integers& given) {
        const Tokenizer& tokenizer = task_of_model(model).tokenizer();
        const Ids ids = ids_of(given);
        for (const int32_t id : ids) {
          if (id < 0 || id >= tokenizer.size())
            refuse("the id {} is not one of the {} tokens", id, tokenizer.size());
        }
        return text_of(tokenizer.decode(ids));
      });
  using LentChunk = Lent<const Chunk*>;
  nb::class_<LentChunk>(module, "Chunk")
      .def("targets",
           [](const LentChunk& chunk) { return bytes_of_ids(ints_in(chunk.get()->targets)); })
      .def("value",
           [](const LentChunk& chunk, const std::string& name) { return chunk.get()->value(name); })
      .def(
          "logits",
          [](const LentChunk& chunk, const Model& other) {
            check_has_head(other.stored());
            return chunk.get()->logits(as_other(other));
          },
          unlocked);
  module.def("run_on_batch", run_on_batch, unlocked);
}

}  // namespace

void bind_objective_tools(nb::module_& module) {
  bind_examples(module);
  bind_lent(module);
}

}  // namespace tapeformer::python
