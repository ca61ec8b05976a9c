#include "train/models/sizing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/data/listing.h"
#include "train/io/progress.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

// Those of a block apply only where it has them.
constexpr std::array kChosenKeys = {"data.vocab_size",
                                    "data.validation_fraction",
                                    "model.layers",
                                    "model.width",
                                    "model.heads",
                                    "model.head_size",
                                    "model.context",
                                    "model.rope_base",
                                    "model.dropout",
                                    "model.bigram_rows",
                                    "model.value_embeddings",
                                    "train.batch_size",
                                    "train.eval_every",
                                    "optimizer.matrix_lr",
                                    "optimizer.embedding_lr",
                                    "optimizer.weight_decay"};

double as_real(int64_t count) { return static_cast<double>(count); }

int64_t nearest_multiple(double value, int64_t unit) {
  return std::max<int64_t>(1, std::llround(value / as_real(unit))) * unit;
}

int64_t nearest_power_of_2(double value, double least, double most) {
  return int64_t{1} << std::lround(std::log2(std::clamp(value, least, most)));
}

// So that config.yaml is easy to read.
double two_digits(double value) { return std::stod(fmt::format("{:.1e}", value)); }

// The rule's choices, each of which builds on those before it.
class Sizer {
 public:
  Sizer(const Resources& resources, Request& request)
      : flops_(resources.flops),
        bytes_(resources.bytes),
        request_(request),
        model_(request.model) {}

  void choose_all() {
    choose_vocabulary();
    choose_context();
    choose_shape();
    choose_heads();
    const double tokens_in_batch = std::min(2800 * std::pow(scale(), 0.2), bytes_ / 100);
    choose("train.batch_size", request_.train.batch_size,
           nearest_multiple(tokens_in_batch / as_real(model_.context), 2));
    choose("train.eval_every", request_.train.eval_every, nearest_multiple(steps() / 5, 50));
    choose_regularisation();
    choose_rates();
  }

  // The tokenizer is not made yet, so these two are estimates.
  double passes() const { return tokens_trained_on() / tokens_of_text(); }
  double steps() const {
    const double tokens_in_batch = as_real(request_.train.batch_size * model_.context);
    return std::clamp(tokens_trained_on() / tokens_in_batch, 1.0, 1e9);
  }

 private:
  template <typename Field, typename Value>
  void choose(const std::string& key, Field& field, Value value) const {
    if (!request_.sets(key)) field = std::move(value);
  }

  // The budget, where 1 is about a minute on two cores.
  double scale() const { return flops_ / 1e13; }

  void choose_vocabulary() {
    if (request_.data.tokenizer != "bpe") return;
    const double size = std::min(1700 * std::pow(scale(), 0.3), std::sqrt(bytes_));
    choose("data.vocab_size", request_.data.vocab_size, nearest_power_of_2(size, 512, 32768));
  }

  // An induction head needs some of RoPE's pairs to stay nearly still over the whole context.
  void choose_context() {
    const double length =
        std::min(std::max(256.0, 210 * std::pow(scale(), 0.3)), std::sqrt(bytes_) / 3);
    choose("model.context", model_.context, nearest_power_of_2(length, 16, 1024));
    if (model_.positions != Positions::kRope) return;
    choose("model.rope_base", model_.rope_base,
           std::vector{10000 * std::pow(std::max(1.0, as_real(model_.context) / 256), 2)});
  }

  // A block has about 12 width^2 parameters. Little text gets a larger model in place of more than
  // 20 passes, up to 10 parameters for each of its tokens.
  void choose_shape() {
    const double parameters =
        std::min(std::max(3.9e5 * std::sqrt(scale()), flops_ / (11 * 20 * tokens_of_text())),
                 10 * tokens_of_text());
    const double layers = 2 * std::cbrt(parameters / 6e5);
    choose("model.layers", model_.layers, std::llround(std::clamp(layers, 2.0, 48.0)));
    const double width = std::sqrt(parameters / (12 * as_real(model_.layers)));
    const int64_t unit = request_.sets("model.heads") ? std::lcm(32, 2 * model_.heads) : 32;
    choose("model.width", model_.width, nearest_multiple(std::max(64.0, width), unit));
  }

  void choose_heads() {
    constexpr int64_t kHeadSize = 64;
    if (request_.sets("model.heads")) return;
    choose("model.head_size", model_.head_size, kHeadSize);
    const int64_t heads = std::max<int64_t>(2, model_.width / model_.head_size.value_or(kHeadSize));
    model_.heads = nearest_multiple(as_real(heads), model_.kv_heads.value_or(1));
  }

  // Large tables memorise any text that they see twice.
  void choose_regularisation() {
    const double dropout = std::max(0.0, 0.075 * std::log2(passes() / 3.5));
    choose("model.dropout", model_.dropout, std::round(100 * dropout) / 100);
    const auto turn_off = [&](const std::string& key, const std::string& value) {
      if (!request_.sets(key) && value_of(request_, key) != "null")
        apply_settings(parse_overrides({key + "=" + value}), static_cast<Config&>(request_));
    };
    if (passes() > 1) turn_off("model.bigram_rows", "0");
    if (passes() > 2) turn_off("model.value_embeddings", "false");
  }

  // These were fitted with Muon, and say nothing about another optimizer. Weight decay makes the
  // weights forget a step within about two passes.
  void choose_rates() {
    OptimizerConfig& optimizer = request_.optimizer;
    if (optimizer.name != OptimizerKind::kMuon) return;
    const double slowing = std::pow(std::max(1.0, steps() / 500), -0.3);
    choose("optimizer.matrix_lr", optimizer.matrix_lr, two_digits(0.03 * slowing));
    if (!model_.tie_embeddings)
      choose("optimizer.embedding_lr", optimizer.embedding_lr, two_digits(0.1 * slowing));
    const double decay = passes() / (2 * steps() * optimizer.matrix_lr.value_or(optimizer.lr));
    choose("optimizer.weight_decay", optimizer.weight_decay,
           two_digits(std::min(0.5, std::max(0.05, decay))));
  }

  double vocabulary() const {
    const std::string& kind = request_.data.tokenizer;
    if (kind == "bpe") return as_real(request_.data.vocab_size);
    return as_real(model_.vocab_size.value_or(kind == "char" || kind == "byte" ? 128 : 32768));
  }
  double tokens_of_text() const {
    return bytes_ / std::max(1.0, 0.5 * std::log2(vocabulary()) - 2.6);
  }
  double tokens_trained_on() const {
    constexpr double kShareOfProducts = 0.65;  // the rest is Muon, small kernels and evaluations
    const double width = as_real(model_.width);
    const double blocks = as_real(model_.layers) * width * (12 * width + as_real(model_.context));
    return std::min(kShareOfProducts * flops_ / (6 * (blocks + vocabulary() * width)),
                    kMostPasses * tokens_of_text());
  }

  double flops_, bytes_;
  Request& request_;
  ModelConfig& model_;
};

}  // namespace

bool has_open_sizes(const Request& request) {
  if (!request.sets("train.minutes") || !request.init_from.empty()) return false;
  const auto* open = task_kind(request).open.target<decltype(&open_running_text)>();
  return open != nullptr && *open == open_running_text;
}

// A file of tokens counts as three bytes for each. With weights, it is the size of a single text
// that a run would pass over as often as it does over the source of its average batch.
double bytes_of_text(const Split& split) {
  const Source::CorpusStats& all = split.source->stats();
  double inverse = split.parts.empty() ? 1 / as_real(split.end - split.begin) : 0;
  for (const Split::Part& part : split.parts)
    inverse += part.share * part.share / as_real(part.end - part.begin);
  return std::max(1.0, (all.id_bound > 0 ? 3 : as_real(all.bytes) / as_real(all.units)) / inverse);
}

// It does not depend on the budget, so that runs of different lengths can be compared.
void choose_validation_share(Request& request) {
  constexpr double kBytes = 300'000;
  DataConfig& data = request.data;
  const auto is_there = [](const std::filesystem::path& path) { return exists(path); };
  if (!has_open_sizes(request) || request.sets("data.validation_fraction") ||
      !std::ranges::all_of(data.path, is_there))
    return;
  double bytes = 1;
  for (const std::filesystem::path& file :
       FileListing(data.path, data, DataKind::kRunningText).files)
    bytes += is_regular_file(file) ? static_cast<double>(file_size(file)) : 0;
  data.validation_fraction = two_digits(std::min(0.05, kBytes / bytes));
}

void choose_sizes(const Resources& resources, Request& request) {
  Sizer(resources, request).choose_all();
  request.validate();
}

double flops_of_length(double bytes, const Request& request) {
  const TrainConfig& train = request.train;
  double flops = 1e10;
  while (flops < 1e18) {
    Request copy = request;
    Sizer sizer({flops, bytes}, copy);
    sizer.choose_all();
    const bool is_long_enough =
        train.epochs ? sizer.passes() >= *train.epochs : sizer.steps() >= as_real(train.steps);
    if (is_long_enough || sizer.passes() >= 20) break;
    flops *= 1.2;
  }
  return flops;
}

void keep_sizes(const Config& earlier, Request& request) {
  if (request.train.minutes && !request.sets("schedule.decay"))
    request.schedule.decay = earlier.schedule.decay;
  if (!has_open_sizes(request)) return;
  std::vector<std::string> settings;
  for (const char* key : kChosenKeys) {
    const std::string value = value_of(earlier, key);
    if (!request.sets(key) && value != "null") settings.push_back(fmt::format("{}={}", key, value));
  }
  apply_settings(parse_overrides(settings), request);
}

std::string describe_sizes(const Config& config) {
  std::string text;
  std::string_view section;
  for (const std::string_view key : kChosenKeys) {
    const std::string value = value_of(config, std::string(key));
    if (value == "null" || (key == "data.vocab_size" && config.data.tokenizer != "bpe") ||
        (key == "data.validation_fraction" && !config.data.validation_path.empty()))
      continue;
    const std::string_view own = key.substr(0, key.find('.'));
    text += fmt::format("{} {}={}", std::exchange(section, own) == own ? "" : "\n ", key, value);
  }
  return text;
}

}  // namespace tapeformer
