#include "train/models/prediction.h"

#include <algorithm>

#include "autograd/tape.h"
#include "nn/inputs.h"
#include "train/data/listing.h"
#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tasks/row_task.h"
#include "train/tasks/translation.h"

namespace tapeformer {

Predictor::Predictor(const Model& model, Options options)
    : model_(model), options_(std::move(options)) {
  if (options_.use != Use::kEmbed) check_has_head(model.stored());
  if (options_.use == Use::kTranslate && !model.task().prompting().answers()) {
    refuse("translate needs a model trained with objective.kind: pairs, and this one has {}",
           task_kind(model.config()).name);
  }
  if (options_.use == Use::kEmbed) check_reads_text(model.config().model);
}

Columns Predictor::columns(const DataConfig& data) const {
  if (options_.use == Use::kEmbed && !model_.config().model.is_embedder())
    return {text_column(data)};
  return model_.task().predicting().input_columns(data);
}

void Predictor::run(const std::filesystem::path& input, const DataConfig& reading,
                    const Write& write) const {
  DataConfig data = reading;
  data.kept = options_.keep;
  const FileListing listing({input}, data, DataKind::kRows);
  for (const DataFile& file : identify_rows(listing.files, data)) {
    const RowStream rows = options_.use == Use::kEmbed
                               ? stream_rows(file, data, columns(data))
                               : model_.task().predicting().open_input(file, data);
    const std::string choice = rows.columns.text();
    note(valid_utf8(
        fmt::format("input: {}{}{}", describe({file}), choice.empty() ? "" : ", ", choice)));
    run(rows, write);
  }
  if (!listing.what_was_skipped().empty())
    note(valid_utf8("input: " + input.string() + listing.what_was_skipped()));
}

void Predictor::run(OrderedJson records, const Write& write) const {
  DataConfig data = model_.config().data;
  data.kept = options_.keep;
  run(stream_rows(std::move(records), data, columns(data)), write);
}

// Many rows at once give batches of like length, but their results must not fill the memory.
void Predictor::run(const RowStream& rows, const Write& write) const {
  constexpr size_t kMostRows = 2048, kMostScores = 1 << 16;
  const size_t at_once =
      std::clamp<size_t>(kMostScores / (model_.config().model.labels.size() + 1), 32, kMostRows);
  std::vector<Row> some;
  std::vector<std::string> truncated, out_of_tokens;  // the places of those rows
  int64_t done = 0;
  for (bool has_more = true; has_more; some.clear()) {
    while (has_more && some.size() < at_once) {
      std::optional<Row> row = rows.next();
      has_more = row.has_value();
      if (row) some.push_back(std::move(*row));
    }
    std::vector<OrderedJson> results = results_of(some);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].contains("truncated"))
        (results[i].erase(kOutOfTokens) > 0 ? out_of_tokens : truncated).push_back(some[i].place);
      write(options_.keep.empty() ? results[i] : with_kept(some[i], results[i]));
    }
    if (has_more) show_status(counted(done += std::ssize(some), "row") + " done");
  }
  if (!truncated.empty()) {
    note(valid_utf8(fmt::format("truncated {} to fit the model's limits: {}",
                                counted(std::ssize(truncated), "row"), first_few(truncated))));
  }
  if (!out_of_tokens.empty()) {
    note(valid_utf8(fmt::format("cut {} after {}, which --tokens can raise: {}",
                                counted(std::ssize(out_of_tokens), "answer"),
                                counted(options_.tokens, "token"), first_few(out_of_tokens))));
  }
}

std::vector<OrderedJson> Predictor::results_of(std::span<const Row> rows) const {
  const UseCompute in_use(model_.compute());
  const Task& task = model_.task();
  std::vector<OrderedJson> results;
  if (options_.use == Use::kTranslate) {
    for (const Translation& answer :
         translate_rows(task, model_.transformer(), rows, options_.beams, INT32_MAX)) {
      results.emplace_back()["answer"] = answer.text;
      mark_if_truncated(results.back(), answer.truncated);
    }
  } else if (options_.use == Use::kEmbed && !model_.config().model.is_embedder()) {
    const Tokenizer::Encode encode = task.tokenizer().encoder();
    for_rows(rows, [&](const Row& row, int64_t /*number*/) {
      results.emplace_back()["embedding"] = mean_hidden_state(encode(row.text("text")));
    });
  } else {
    results = task.predicting().predict(model_.transformer(), rows, options_.tokens);
  }
  return results;
}

// A line of plain text has only the one value, under the name of its role.
OrderedJson Predictor::with_kept(const Row& row, const OrderedJson& result) const {
  const auto is_column_of_a_score = [&](const std::string& name) {  // as CSV names them
    constexpr std::string_view kStart = "score_";
    return name.starts_with(kStart) &&
           member(result, "scores").contains(name.substr(kStart.size()));
  };
  OrderedJson line;
  for (const std::string& name : options_.keep) {
    const bool has_columns = row.kept.contains(name);
    if (!has_columns && !row.values.contains(name))
      row.reject(
          fmt::format("this input has no columns, so it has no {} to keep", list_of_names({name})));
    std::string key = name;
    while (result.contains(key) || key == "truncated" || is_column_of_a_score(key) ||
           (key != name && std::ranges::count(options_.keep, key) > 0))
      key.insert(0, "input_");
    line[key] = member(has_columns ? row.kept : row.values, name);
  }
  line.update(result);
  return line;
}

// A text that is longer than the context is read in pieces, and an empty one gives zeros.
OrderedJson Predictor::mean_hidden_state(const Ids& ids) const {
  const NoTape no_tape;
  const ModelConfig& config = model_.config().model;
  const int64_t room = config.source_context() - std::ssize(model_.task().framed({}));
  std::vector<float> vector(config.width);
  for (int64_t first = 0; first < std::ssize(ids); first += room) {
    const int64_t length = std::min(room, std::ssize(ids) - first);
    Example example{.tokens =
                        model_.task().framed({ids.begin() + first, ids.begin() + first + length})};
    example.prefix = static_cast<int32_t>(example.tokens.size());
    const Var pooled =
        mean(model_.transformer().encode(collate(std::span(&example, 1)).input.tokens), 1);
    const float share = static_cast<float>(length) / static_cast<float>(ids.size());
    for (size_t i = 0; i < vector.size(); ++i) vector[i] += share * pooled.value().floats()[i];
  }
  return vector;
}

}  // namespace tapeformer
