// Objectives written in Python, and the batches and models that they are given.

#include <nanobind/stl/map.h>

#include "autograd/tape_internals.h"
#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/data/example_source.h"
#include "train/engine/initial_model.h"
#include "train/formats/stored_model.h"
#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

// One call into an objective's code. What Python was lent for it works only until it returns.
struct ObjectiveCall {
  const Task* task;
  std::vector<Tokenizer>* alike;  // other models' tokenizers that are known to match the task's
  Random random{0};               // that of the step
  uint64_t samplings = 0;         // so far in this call
};
thread_local std::weak_ptr<ObjectiveCall> running_call;

class CallScope {
 public:
  explicit CallScope(const ObjectiveCall& call)
      : call_(std::make_shared<ObjectiveCall>(call)), outer_(std::exchange(running_call, call_)) {}
  ~CallScope() { running_call = outer_; }
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  std::shared_ptr<ObjectiveCall> call_;
  std::weak_ptr<ObjectiveCall> outer_;
};

bool is_running(const std::weak_ptr<ObjectiveCall>& call) {
  return !call.expired() && call.lock() == running_call.lock();
}

const ObjectiveCall& current_call(const char* what) {
  const ObjectiveCall* call = running_call.lock().get();
  if (call == nullptr)
    refuse("{} works only inside an objective's example, loss or token_loss", what);
  return *call;
}

// A value that points into a step, and so must not be used after the call that it was lent for.
template <typename T>
class Lent {
 public:
  explicit Lent(T value) : value_(std::move(value)) {}

  const T& get() const {
    if (is_running(call_)) return value_;
    refuse("the model or the chunk that a loss is given works only during that call");
  }

 private:
  T value_;
  std::weak_ptr<ObjectiveCall> call_ = running_call;
};

// The run's model, or that model as it was before step 1.
struct RunModel {
  ConstantModel network;
  std::function<ConstantModel()> initial;  // empty if this is that one

  bool learns() const { return static_cast<bool>(initial); }
};

// It owns its examples, so it stays a plain batch after the call that it was made for.
class OwnedBatch {
 public:
  explicit OwnedBatch(std::vector<Example> examples) {
    if (examples.empty()) refuse("a batch needs at least one example");
    const auto storage = std::make_shared<std::vector<Example>>(std::move(examples));
    batch_ = collate(*storage);
    batch_.storage = storage;
  }
  OwnedBatch(Batch batch, std::weak_ptr<ObjectiveCall> call)
      : batch_(std::move(batch)), call_(std::move(call)) {
    batch_.storage =
        std::make_shared<std::vector<Example>>(batch_.examples.begin(), batch_.examples.end());
    batch_.examples = *batch_.storage;
  }

  const Batch& batch() const { return batch_; }

  // For a model that trains on it. Each pass has dropout masks of its own.
  Batch next_pass(const Transformer& model) {
    if (!is_running(call_)) return plain(model);
    Batch batch = batch_;
    batch.input.dropout_keys =
        dropout_keys_of_pass(batch.input.dropout_keys, kPassStride * passes_++);
    return batch;
  }

  Batch plain(const Transformer& model) const {
    for (size_t i = 0; i < batch_.examples.size() && !is_running(call_); ++i) {
      const std::string fault =
          fault_of(batch_.examples[i], model.config(), *model.config().vocab_size);
      if (!fault.empty()) refuse("example {} of the batch: {}", i, fault);
    }
    return {{batch_.input.tokens, batch_.input.source}, batch_.targets};
  }

 private:
  static constexpr int64_t kPassStride = 1 << 20;  // Batch::other takes the small numbers

  Batch batch_;
  std::weak_ptr<ObjectiveCall> call_;
  int64_t passes_ = 0;
};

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

// From the package: a dict of (total, count) by name.
Means means_of(nb::handle sums) {
  Means means;
  for (const auto& [name, sum] : nb::cast<std::map<std::string, std::pair<double, double>>>(sums))
    means[name] = {sum.first, sum.second};
  return means;
}

// What `objective` registers. start(keys) gives a _Runner, which holds one instance of the class.
struct PythonObjective {
  SharedPyObject start;
  bool has_loss, has_token_loss;
  // The runner that was made before the data was read, until a task trains or scores with it.
  std::optional<std::pair<OwnKeys, SharedPyObject>> waiting;

  SharedPyObject runner_for(const OwnKeys& keys) const {
    const nb::dict values;
    for (const auto& [name, value] : keys) values[name.c_str()] = object_of(value);
    return SharedPyObject(start.get()(values));
  }
};

class PythonTask : public Task {
 public:
  PythonTask(const TaskSetup& setup, std::shared_ptr<PythonObjective> objective)
      : Task(setup), objective_(std::move(objective)) {}

  void prepare_step(const Transformer& model, Step& step) const override {
    if (!objective_->has_loss) Task::prepare_step(model, step);
  }

  double divisor(std::span<const Example> examples) const override {
    return objective_->has_loss ? static_cast<double>(examples.size()) : Task::divisor(examples);
  }

  Loss loss(const Transformer& model, const Batch& batch) const override {
    if (objective_->has_token_loss) return token_loss(model, batch, own_token_loss());
    if (!objective_->has_loss) return Task::loss(model, batch);
    const CallScope scope({this, &alike_, batch.step != nullptr ? batch.step->random : Random(0)});
    std::vector<OwnedBatch> batches = {{batch, running_call}};
    for (size_t i = 0; has_columns() && i < batch.examples.front().others.size(); ++i)
      batches.emplace_back(batch.other(i), running_call);
    const nb::gil_scoped_acquire locked;
    const nb::object result = call("loss", Lent<RunModel>({{&model}, batch.initial}), batches);
    const auto losses = nb::cast<Var>(result[0]);
    if (open_tape_of_thread() != nullptr && !losses.needs_gradient()) {
      refuse(
          "the loss of the objective '{}' has no gradient. Compute it with ops from the Vars that "
          "`model` gives, and not from arrays",
          setup().kind->name);
    }
    return {losses, means_of(result[1])};
  }

  Score score(const Transformer& model, const Batch& batch) const override {
    if (objective_->has_loss) {
      Score own = score_own_loss(model, batch);
      if (has_columns()) return own;
      Score of_base = base().score(model, batch);
      own.metrics.merge(of_base.metrics);  // a name that both have stays the objective's
      own.outcomes = std::move(of_base.outcomes);
      return own;
    }
    const bool scores_tokens = model_config().predicts_tokens() && model_config().reads_text();
    if (objective_->has_token_loss && scores_tokens)
      return score_tokens(model, batch, own_token_loss());
    return Task::score(model, batch);
  }

  void finalize_metrics(Score& score) const override {
    if (!objective_->has_loss || !has_columns()) base().finalize_metrics(score);
    const nb::gil_scoped_acquire locked;
    const nb::object name = runner().attr("main_metric");
    if (!name.is_none()) score.main_metric = utf8_of(name);
    objective_->waiting.reset();
  }

  std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                      const Score& score) const override {
    if (!objective_->has_loss) return Task::baseline_loss(training, validation, score);
    const nb::gil_scoped_acquire locked;
    return nb::cast<std::optional<double>>(runner().attr("baseline_loss"));
  }

 private:
  bool has_columns() const { return setup().kind->has_columns(); }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override {
    {
      const nb::gil_scoped_acquire locked;
      note_keys_read();
    }
    if (!has_columns()) return Task::examples_of(split, need);
    return rows_of(split, [&](const RowFields& fields) -> std::optional<Example> {
      const CallScope scope({this, &alike_});
      const nb::gil_scoped_acquire locked;
      auto examples = nb::cast<std::vector<Example>>(call("example", cells_of(fields)));
      if (examples.empty()) return std::nullopt;
      Example first = std::move(examples.front());
      first.others.assign(examples.begin() + 1, examples.end());
      if (objective_->has_loss) first.fields = std::make_shared<RowFields>(fields);
      return first;
    });
  }

  TokenLoss own_token_loss() const {
    return [this](const Var& logits, const Chunk& chunk) {
      const CallScope scope({this, &alike_});
      const nb::gil_scoped_acquire locked;
      const nb::object result = call("token_loss", logits, Lent<const Chunk*>(&chunk));
      for (const auto& [name, mean] : means_of(result[1])) chunk.metrics[name] += mean;
      return nb::cast<Var>(result[0]);
    };
  }

  // The rest need the GIL. A task that only writes or exports never makes an instance.
  nb::handle runner() const {
    const OwnKeys& keys = setup().shared->keys;
    const auto& waiting = objective_->waiting;
    if (!runner_)
      runner_ = waiting && waiting->first == keys ? waiting->second : objective_->runner_for(keys);
    return runner_->get();
  }

  void note_keys_read() const {
    const auto names = nb::cast<std::vector<std::string>>(runner().attr("keys_read")());
    const std::lock_guard lock(setup().shared->mutex);
    setup().shared->keys_read.insert(names.begin(), names.end());
  }

  template <typename... Arguments>
  nb::object call(const char* method, const Arguments&... arguments) const {
    nb::object result = PythonListener::call_within_step(
        nb::getattr(runner(), method), nb::cast(arguments, nb::rv_policy::copy)...);
    note_keys_read();
    return result;
  }

  std::shared_ptr<PythonObjective> objective_;
  mutable std::optional<SharedPyObject> runner_;
  mutable std::vector<Tokenizer> alike_;
};

void register_objective(const std::string& name, const std::string& base, nb::handle keys,
                        const std::vector<std::string>& columns, nb::handle start, bool has_loss,
                        bool has_token_loss) {
  const auto objective = std::make_shared<PythonObjective>(
      PythonObjective{SharedPyObject(start), has_loss, has_token_loss});
  register_task({.name = name,
                 .base = base,
                 .keys = own_keys_of(keys),
                 .columns = columns,
                 .make =
                     [objective](const TaskSetup& setup) {
                       return std::make_shared<PythonTask>(setup, objective);
                     },
                 .before_reading =
                     [objective](const Config& config) {
                       const OwnKeys values = objective_keys(config, task_kind(config));
                       const nb::gil_scoped_acquire locked;
                       objective->waiting.reset();
                       objective->waiting.emplace(values, objective->runner_for(values));
                     }});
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

bool is_inside_objective() { return !running_call.expired(); }

void bind_objectives(nb::module_& module) {
  bind_examples(module);
  bind_lent(module);
  module.def("register_objective", register_objective);
}

}  // namespace tapeformer::python
