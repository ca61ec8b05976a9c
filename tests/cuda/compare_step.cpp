// Compares the loss and each gradient of one step, in f32 and in bf16, with the CPU's in f32.
//
//   compare_step FOLDER CONFIG [SETTING...]
//
// It prints a line of JSON for each precision. For the worst of any wrong gradients, FOLDER gets
// the values around the largest difference, and the CPU's.

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "core/random.h"
#include "train/config/config_file.h"
#include "train/engine/trainer.h"
#include "train/io/json.h"
#include "train/io/npy.h"
#include "train/models/compute.h"
#include "train/models/factory.h"
#include "train/models/resolve.h"

namespace tapeformer {
namespace {

struct Taken {
  double loss = 0;
  std::vector<float> gradients;  // flat

  bool operator==(const Taken&) const = default;
};

// As in text, a few tokens are far more common than the rest.
std::vector<Example> skewed_examples(const Config& config) {
  Random random(config.seed);
  const auto sequence = [&] {
    Ids ids(config.model.context);
    for (int32_t& id : ids)
      id = static_cast<int32_t>(
          random.below(1 + random.below(1 + random.below(config.model.vocab_size.value_or(1)))));
    return ids;
  };
  std::vector<Example> examples(config.train.batch_size);
  for (Example& example : examples) example = {sequence(), sequence()};
  return examples;
}

// Gains of 1 and biases of 0 would hide mistakes.
std::vector<float> shaken_weights(Transformer& model, uint64_t seed) {
  model.parameters().initialize(seed);
  Random random(seed);
  for (const Parameter& parameter : model.parameters().all()) {
    if (parameter.spec().group != ParameterGroup::kVector) continue;
    for (float& value : parameter.var().value().mutable_floats())
      value += 0.05F * static_cast<float>(random.normal());
  }
  return model.parameters().values().to_vector();
}

// The same step so many times. On a GPU the first goes call by call, and the last as a graph.
std::pair<Taken, Taken> first_and_last(const Config& config, const std::vector<float>& weights,
                                       int times) {
  const UseCompute in_use(choose_compute(config).in_f32());
  const std::unique_ptr<Transformer> model = make_model(config);
  Parameters& parameters = model->parameters();
  parameters.allocate();
  std::ranges::copy(weights, parameters.values().mutable_floats().begin());
  Trainer trainer(config, *model, make_task(config, Tokenizer::bytes()));
  const std::vector<Example> examples = skewed_examples(config);
  Taken first, last;
  for (int time = 0; time < times; ++time) {
    Taken& taken = time == 0 ? first : last;
    taken.loss =
        trainer.step(examples, [&] { taken.gradients = parameters.gradients().to_vector(); }).loss;
  }
  return {std::move(first), std::move(last)};
}

struct Difference {
  Parameter parameter;
  double error = 0;   // the length of the difference, over that of the CPU's gradient
  int64_t worst = 0;  // the element that differs most
};

Difference difference_in(const Parameter& parameter, const Taken& actual, const Taken& expected) {
  Difference result{parameter};
  double squares = 0, length = 1e-30, largest = 0;
  for (int64_t i = 0, count = parameter.spec().shape.elements(); i < count; ++i) {
    const double wanted = expected.gradients[parameter.offset() + i];
    const double got = actual.gradients[parameter.offset() + i];
    const double apart = std::isnan(got) ? INFINITY : std::abs(got - wanted);
    squares += apart * apart;
    length += wanted * wanted;
    if (apart > largest) std::tie(largest, result.worst) = std::pair(apart, i);
  }
  result.error = std::sqrt(squares / length);
  return result;
}

// Saves whole rows, and returns the index of their first element.
int64_t keep_rows(const Difference& difference, const Taken& taken,
                  const std::filesystem::path& file) {
  constexpr int64_t kMostValues = 1 << 14;
  const Shape& shape = difference.parameter.spec().shape;
  const int64_t columns = shape[-1], all = shape.elements() / columns;
  const int64_t rows = std::clamp<int64_t>(kMostValues / columns, 1, all);
  const int64_t first =
      std::clamp<int64_t>(difference.worst / columns - rows / 2, 0, all - rows) * columns;
  const auto start = taken.gradients.begin() + difference.parameter.offset() + first;
  std::filesystem::create_directories(file.parent_path());
  write_npy(file, Tensor::from_floats({rows, columns}, {start, start + rows * columns}));
  return first;
}

OrderedJson compare_gradients(const Parameters& parameters, const Taken& actual,
                              const Taken& expected, double tolerance,
                              const std::filesystem::path& folder) {
  constexpr size_t kMostKept = 6;
  std::vector<Difference> differences;
  for (const Parameter& parameter : parameters.all())
    differences.push_back(difference_in(parameter, actual, expected));
  std::ranges::stable_sort(differences, std::greater(), &Difference::error);
  OrderedJson rows = OrderedJson::array();
  for (const Difference& each : differences) {
    const std::string& name = each.parameter.spec().name;
    OrderedJson row = {{"parameter", name},
                       {"error", each.error},
                       {"passed", each.error <= tolerance},
                       {"worst_element", each.worst}};
    if (each.error > tolerance && rows.size() < kMostKept) {
      row["first_kept_element"] = keep_rows(each, actual, folder / (name + ".npy"));
      keep_rows(each, expected, folder / (name + ".expected.npy"));
    }
    rows.push_back(row);
  }
  return rows;
}

bool compare_step(const std::filesystem::path& folder, const std::string& file,
                  const std::vector<std::string>& settings) {
  Config config = resolve_shape(load_config(file, settings));
  config.optimizer = {.lr = 0};
  config.train.precision = PrecisionChoice::kF32;
  Config on_the_cpu = config;
  on_the_cpu.train.device = Device::kCpu;
  const std::unique_ptr<Transformer> model = make_model(on_the_cpu);
  const std::vector<float> weights = shaken_weights(*model, config.seed);
  const Taken expected = first_and_last(on_the_cpu, weights, 1).first;
  bool all_passed = true;
  for (const bool in_bf16 : {false, true}) {
    const std::string precision = in_bf16 ? "bf16" : "f32";
    const double tolerance = in_bf16 ? 5e-2 : 1e-3;
    if (in_bf16) config.train.precision = PrecisionChoice::kBF16;
    const auto [first, last] = first_and_last(config, weights, 3);
    const OrderedJson gradients =
        compare_gradients(model->parameters(), first, expected, tolerance, folder / precision);
    const bool passed = gradients[0]["passed"] && first == last &&
                        std::abs(first.loss - expected.loss) <= tolerance / 10;
    const OrderedJson line = {{"precision", precision},   {"passed", passed},
                              {"loss", first.loss},       {"cpu_loss", expected.loss},
                              {"repeats", first == last}, {"tolerance", tolerance},
                              {"gradients", gradients}};
    std::puts(line.dump().c_str());
    std::fflush(stdout);
    all_passed = all_passed && passed;
  }
  return all_passed;
}

}  // namespace
}  // namespace tapeformer

int main(int argc, char** argv) try {
  tapeformer::check(argc >= 3, "usage: compare_step FOLDER CONFIG [SETTING...]");
  return tapeformer::compare_step(argv[1], argv[2], {argv + 3, argv + argc}) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
