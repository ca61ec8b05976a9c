// Objectives written in Python.

#include <nanobind/stl/map.h>

#include "autograd/tape_internals.h"
#include "train/python/objective_call.h"

namespace tapeformer::python {
namespace {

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

}  // namespace

bool is_inside_objective() { return !running_call.expired(); }

void bind_objectives(nb::module_& module) {
  bind_objective_tools(module);
  module.def("register_objective", register_objective);
}

}  // namespace tapeformer::python
