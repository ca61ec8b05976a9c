// A tag for each word, as in named-entity recognition. A word's first token carries its tag.

#include <utf8proc.h>

#include <algorithm>

#include "train/data/conll.h"
#include "train/io/progress.h"
#include "train/tasks/generation.h"
#include "train/tasks/head_fit.h"
#include "train/tasks/labels.h"
#include "train/tasks/metrics.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

using Words = std::vector<std::string>;

struct Entity {
  std::string type;
  size_t begin, end;  // in words

  auto operator<=>(const Entity&) const = default;
};

// As conlleval counts them: I- starts an entity too, unless it goes on with one of its type.
std::vector<Entity> entities_of(const Words& tags) {
  std::vector<Entity> entities;
  bool is_open = false;
  for (size_t i = 0; i < tags.size(); ++i) {
    const char mark = is_entity_tag(tags[i]) ? tags[i][0] : 'S';
    const std::string type = is_entity_tag(tags[i]) && mark != 'O' ? tags[i].substr(2) : tags[i];
    if (is_open && (mark == 'I' || mark == 'E' || mark == 'L') && entities.back().type == type) {
      ++entities.back().end;
    } else if (mark != 'O') {
      entities.push_back({type, i, i + 1});
    }
    is_open = mark == 'B' || mark == 'I';
  }
  return entities;
}

// A text with its words. Their places count characters, as Python's indices do.
struct Sentence {
  std::u32string text;
  std::vector<std::pair<size_t, size_t>> places;

  std::string between(size_t begin, size_t end) const {
    std::string bytes;
    for (const char32_t character : text.substr(begin, end - begin)) bytes += to_utf8(character);
    return bytes;
  }
};

// As BERT's tokenizer finds them: each punctuation mark and each ideograph is a word.
Sentence split_into_words(std::string_view text) {
  Sentence sentence;
  for (bool in_word = false; !text.empty();) {
    const bool is_space = without_leading_space(text).size() < text.size();
    const char32_t character = take_character(text);
    const bool is_alone = (character < 128 && std::ispunct(static_cast<int>(character)) != 0) ||
                          utf8proc_category_string(static_cast<int32_t>(character))[0] == 'P' ||
                          (character >= 0x3400 && character <= 0x9FFF);
    if (!is_space && (is_alone || !in_word)) sentence.places.emplace_back(sentence.text.size(), 0);
    sentence.text += character;
    if (!is_space) sentence.places.back().second = sentence.text.size();
    in_word = !is_space && !is_alone;
  }
  return sentence;
}

Words list_in(const Row& row, const char* role) {
  if (!member(row.values, role).is_array()) refuse("the {} must be a list", role);
  Words items;
  for (const OrderedJson& item : row.values[role])
    items.push_back(item.is_string() ? item.get<std::string>() : label_text(item));
  return items;
}

// BIO marks the same entities as BIOES or BILOU, and is all that transformers' pipeline reads.
std::string in_bio(std::string tag) {
  if (!is_entity_tag(tag)) return tag;
  if (tag[0] == 'S' || tag[0] == 'U') tag[0] = 'B';
  if (tag[0] == 'E' || tag[0] == 'L') tag[0] = 'I';
  return tag;
}

Sentence sentence_of(const Row& row) {
  if (!member(row.values, "words").is_array()) return split_into_words(row.text("words"));
  Sentence sentence;
  for (const std::string& word : list_in(row, "words")) {
    if (!sentence.places.empty()) sentence.text += U' ';
    const size_t begin = sentence.text.size();
    for (std::string_view rest = word; !rest.empty();) sentence.text += take_character(rest);
    sentence.places.emplace_back(begin, sentence.text.size());
  }
  return sentence;
}

Columns tag_columns(const DataConfig& data) {
  Columns columns = {text_column(data), label_column(data, Column::kRequiredOrLast)};
  columns[0].role = "words";
  columns[0].usual = {{"tokens", "words"}, {"text", "sentence"}};
  columns[1].role = "tags";
  columns[1].repeats = false;
  columns[1].usual = {{"tags", "ner_tags"}, {"labels", "label"}};
  return columns;
}

RowStream read_conll(const DataFile& file, const DataConfig& config) {
  return stream_rows(parse_conll(read_text(file.path, config.encoding), file.path));
}

class Tag : public SetTask {
 public:
  using SetTask::SetTask;

  Loss loss(const Transformer& model, const Batch& batch) const override {
    const Tensor targets = Tensor::from_ints(batch.input.tokens.ids.shape(), batch.targets);
    return sum(cross_entropy(model(batch.input), targets,
                             {static_cast<float>(key<double>("label_smoothing"))}));
  }

  // An entity is right if its type and both its ends are.
  Score score(const Transformer& model, const Batch& batch) const override {
    const std::span<const Example> examples = batch.examples;
    Score score{.metrics = {{"accuracy", {}}}};
    const Tensor logits = model(batch.input).value();
    const Tensor targets = Tensor::from_ints({logits.rows()}, batch.targets);
    score.loss = {sum(cross_entropy(Var(logits), targets)).value().item(),
                  static_cast<double>(count_targets(examples))};
    for (size_t i = 0; i < examples.size(); ++i) {
      Words wanted, given;
      for (size_t place = 0; place < examples[i].targets.size(); ++place) {
        if (examples[i].targets[place] == kNoTarget) continue;
        const auto row = logits.floats().subspan((i * logits.shape()[1] + place) * labels().size(),
                                                 labels().size());
        wanted.push_back(labels()[examples[i].targets[place]]);
        given.push_back(labels()[likeliest_label(row, examples[i].targets[place])]);
        score.metrics["accuracy"] += {wanted.back() == given.back() ? 1.0 : 0.0, 1};
      }
      const std::vector<Entity> true_ones = entities_of(wanted);
      const std::vector<Entity> found = entities_of(given);
      for (const Entity& entity : true_ones)
        count_case(score.metrics, entity.type, true, std::ranges::count(found, entity) > 0);
      for (const Entity& entity : found) {
        if (std::ranges::count(true_ones, entity) == 0)
          count_case(score.metrics, entity.type, false, true);
      }
    }
    return score;
  }

  std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                      const Score& score) const override {
    return label_baseline_loss(training, validation, std::ssize(labels()), score.examples);
  }

  void fit_head(const Transformer& model, const Dataset& training) const override {
    const std::vector<Example> examples = every_example(training);
    std::vector<float> wanted;
    for (const Example& example : examples) {
      for (const int32_t target : example.targets) {
        if (target == kNoTarget) continue;
        wanted.resize(wanted.size() + labels().size());
        wanted[wanted.size() - labels().size() + target] = 1;
      }
    }
    fit_label_head(model, examples, HeadLoss::kSoftmax,
                   Tensor::from_floats({count_targets(examples), std::ssize(labels())}, wanted));
  }

  // Each tag follows the first token of its word.
  std::string show(const Example& example) const override {
    TextStream stream(tokenizer_);
    std::string text;
    for (size_t i = 0; i < example.tokens.size(); ++i) {
      text += stream.feed(example.tokens[i]);
      if (example.targets[i] != kNoTarget) text += "⟦" + labels()[example.targets[i]] + "⟧";
    }
    return text + stream.finish();
  }

  Columns input_columns(const DataConfig& data) const override { return {tag_columns(data)[0]}; }

  // A text file that is not CoNLL has a text on each line.
  RowStream open_input(const DataFile& file, const DataConfig& data) const override {
    std::string start;
    if (file.format != "json" && file.format != "Parquet" && is_regular_file(file.path))
      TextReader(file.path, data.encoding).read_more(start);
    return looks_like_conll(start) || file.path.extension() == ".conll"
               ? read_conll(file, data)
               : RowTask::open_input(file, data);
  }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t /*tokens*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Sentence> sentences;
    std::vector<Example> examples;
    for_rows(rows, [&](const Row& row, int64_t number) {
      const Sentence& sentence = sentences.emplace_back(sentence_of(row));
      Words words;
      Ids indices;  // as targets, they mark where each word starts
      for (const auto& [begin, end] : sentence.places) {
        indices.push_back(static_cast<int32_t>(words.size()));
        words.push_back(sentence.between(begin, end));
      }
      add_examples(config_.row_limit(), encode, words, indices, number, examples);
    });
    std::vector<Words> tags;
    std::vector<std::vector<float>> shares;
    for (const Sentence& sentence : sentences) {
      tags.emplace_back(sentence.places.size(), "O");
      shares.emplace_back(sentence.places.size());
    }
    for_outputs(model, examples, [&](size_t index, std::span<const float> logits) {
      const Example& example = examples[index];
      for (size_t place = 0; place < example.targets.size(); ++place) {
        if (example.targets[place] == kNoTarget) continue;
        const auto row = logits.subspan(place * labels().size(), labels().size());
        tags[example.row][example.targets[place]] = labels()[greedy(row)];
        shares[example.row][example.targets[place]] = std::ranges::max(probabilities_of(row));
      }
    });
    std::vector<OrderedJson> results(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      OrderedJson& list = results[i]["entities"] = OrderedJson::array();
      for (const Entity& entity : entities_of(tags[i])) {
        const size_t start = sentences[i].places[entity.begin].first,
                     end = sentences[i].places[entity.end - 1].second;
        RunningMean share;
        for (size_t word = entity.begin; word < entity.end; ++word) share += {shares[i][word], 1};
        list.push_back({{"label", entity.type},
                        {"text", sentences[i].between(start, end)},
                        {"start", start},
                        {"end", end},
                        {"score", share.value()}});
      }
    }
    return results;
  }

 private:
  const Words& labels() const { return config_.model.labels; }

  // A sentence that is longer than the context is cut between two words, into several examples.
  void add_examples(int64_t limit, const Tokenizer::Encode& encode, const Words& words,
                    const Ids& targets, int64_t row, std::vector<Example>& examples) const {
    const int64_t before = std::ssize(tokenizer_.tables().before);
    const size_t room = limit - tokenizer_.framed({}).size();
    // A BPE's token holds the space before its word. The other kinds add their own, or have none.
    const bool needs_space = tokenizer_.tables().kind != TokenizerTables::kForeign &&
                             !tokenizer_.tables().add_prefix_space;
    Ids ids, own;
    const auto close = [&] {
      Example& example = examples.emplace_back(input_of(limit, std::exchange(ids, {})));
      std::ranges::copy(std::exchange(own, {}), example.targets.begin() + before);
      example.row = row;
    };
    for (size_t i = 0; i < words.size(); ++i) {
      Ids word = encode((needs_space ? " " : "") + words[i]);
      word.resize(std::min(word.size(), room));
      if (word.empty()) continue;  // the tokenizer drops all its characters
      if (ids.size() + word.size() > room) close();
      own.resize(ids.size() + word.size(), kNoTarget);
      own[ids.size()] = targets[i];
      ids.insert(ids.end(), word.begin(), word.end());
    }
    if (!ids.empty()) close();
  }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    const LabelIndex index(config_);
    std::vector<Example> examples;
    int64_t untagged = 0;
    for_rows(split, [&](const Row& row, int64_t number) {
      const Words words = list_in(row, "words");
      Ids targets;
      for (const std::string& tag : list_in(row, "tags")) {
        // A word that nobody has tagged is read, and not scored.
        const bool is_untagged = !index.find(tag) && may_mean_no_label(tag);
        targets.push_back(is_untagged ? kNoTarget : index.at(index.find(tag) ? tag : in_bio(tag)));
      }
      if (targets.size() != words.size())
        refuse("there are {} words, but {} tags", words.size(), targets.size());
      if (std::ranges::count(targets, kNoTarget) == std::ssize(targets)) ++untagged;
      add_examples(example_length(), encode, words, targets, number, examples);
    });
    if (untagged > 0) {
      note(fmt::format("nothing is scored in {} of {} with no tags", counted(untagged, "row"),
                       split.name));
    }
    return dataset_of_rows(split, std::move(examples));
  }
};

// A table's cell holds no list, so all but JSON and Parquet is CoNLL.
std::shared_ptr<Source> open_tagged(const Paths& /*paths*/, const Paths& files,
                                    const DataConfig& config) {
  const auto read = [&](const DataFile& file) {
    const bool has_fields = file.format == "json" || file.format == "Parquet";
    return has_fields ? stream_rows(file, config, tag_columns(config)) : read_conll(file, config);
  };
  return std::make_shared<RowSource>(identify_rows(files, config), config, read,
                                     RowRules{.ignored_in_copies = {"tags"}, .more_text = " "});
}

void choose_tagger_head(Request& config, const Corpus& corpus) {
  adopt_roles(config, corpus);
  LabelColumn column("tags");
  const LabelIndex known(config);
  for (const Split& split : {corpus.training, corpus.validation}) {
    for_rows(split, [&](const Row& row, int64_t /*number*/) {
      for (const std::string& tag : list_in(row, "tags"))
        column.add(known.find(tag) ? tag : in_bio(tag), row.place);
    });
  }
  column.choose_classes(config, config.model.pooling == Pooling::kNone);
  if (config.model.labels.size() < 2 || std::ranges::none_of(config.model.labels, is_entity_tag)) {
    refuse(
        "the tags are {}, and this needs at least two such as O, B-PER and I-PER. If they are "
        "numbers, list "
        "their names in model.labels",
        first_few(config.model.labels));
  }
  config.model.pooling = Pooling::kNone;
  config.model.normalize = false;
  note(fmt::format("{}: {}", counted(std::ssize(config.model.labels), "tag"),
                   first_few(config.model.labels)));
}

}  // namespace

TaskKind tag_task() {
  return {.name = "tag",
          .make = construct<Tag>,
          .families = {Family::kEncoder},
          .open = open_tagged,
          .choose_head = choose_tagger_head,
          .draws_in_epochs = true};
}

}  // namespace tapeformer
