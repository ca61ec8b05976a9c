// Running text of any size. Each pass streams it, and the cache keeps what the passes make.

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/tasks.h"
#include "train/data/cache.h"
#include "train/data/documents.h"
#include "train/data/source.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

constexpr double kBpeSampleBytes = 12 << 20;
constexpr size_t kTaskBytes = 128 << 10;

// The bytes in the first `count` characters.
size_t bytes_in(std::string_view text, int64_t count) {
  size_t size = 0;
  while (size < text.size() && (!starts_character(text[size]) || count-- > 0)) ++size;
  return size;
}

// One pass over the characters [begin, end), which shows its progress.
class TextPass {
 public:
  TextPass(const DataFiles& files, const DataConfig& config, std::string activity,
           int64_t begin = 0, int64_t end = INT64_MAX)
      : reader_(files, config), activity_(std::move(activity)), begin_(begin), end_(end) {}

  int64_t position() const { return position_; }
  const Tally& tally() const { return reader_.tally(); }

  // Shows the progress, and throws if a stop was asked for. Only a thread with a Listener does
  // either.
  void tick() const {
    check_for_stop();
    show_progress();
  }

  std::optional<Piece> next() {
    std::optional<Piece> piece;
    while (position_ < end_ && (piece = reader_.next())) {
      std::string& text = piece->text;
      const int64_t first = position_;
      position_ += std::ranges::count_if(text, [](char byte) { return starts_character(byte); });
      if (position_ >> 20 != first >> 20) tick();
      if (position_ <= begin_) continue;
      if (position_ > end_) text.resize(bytes_in(text, end_ - first));
      const std::string_view before =
          std::string_view(text).substr(0, bytes_in(text, begin_ - first));
      if (!piece->is_record) piece->line += std::ranges::count(before, '\n');
      text.erase(0, before.size());
      return piece;
    }
    return std::nullopt;
  }

  // The next pieces, in up to `count` groups that are each worth a thread's while.
  std::vector<std::vector<Piece>> next_tasks(size_t count) {
    std::vector<std::vector<Piece>> tasks;
    size_t bytes = kTaskBytes;
    while (tasks.size() < count || bytes < kTaskBytes) {
      std::optional<Piece> piece = next();
      if (!piece) break;
      if (bytes >= kTaskBytes) {
        tasks.emplace_back();
        bytes = 0;
      }
      bytes += tasks.back().emplace_back(std::move(*piece)).text.size();
    }
    return tasks;
  }

 private:
  void show_progress() const {
    const double seconds = watch_.seconds();
    if (seconds < 1) return;
    if (end_ == INT64_MAX)
      return show_status(
          fmt::format("{}: {} million characters", activity_, with_commas(position_ / 1'000'000)));
    const double share = static_cast<double>(std::min(position_, end_)) / static_cast<double>(end_);
    show_status(fmt::format("{}: {:.0f}%, {} left", activity_, 100 * share,
                            format_duration(seconds / share - seconds)));
  }

  DocumentReader reader_;
  std::string activity_;
  int64_t begin_, end_, position_ = 0;
  Stopwatch watch_;
};

// Some tokenizers put a space before each text, as Llama 2's does. In the middle of a document,
// a character of ours goes first and takes that space, and then its ids are dropped.
Ids encode_continuation(const std::string& text, const Tokenizer::Encode& encode) {
  const std::string lead = text.starts_with(' ') ? "a" : "\n";
  const Ids dropped = encode(lead), all = encode(lead + text);
  const auto [unmatched, rest] = std::ranges::mismatch(dropped, all);
  return unmatched == dropped.end() ? Ids(rest, all.end()) : encode(text);
}

// Where the tokenizer refuses a piece, this finds the line.
Ids encode_piece(const Piece& piece, const Tokenizer::Encode& encode, bool continues) {
  try {
    return continues ? encode_continuation(piece.text, encode) : encode(piece.text);
  } catch (const InputError& error) {
    int64_t number = piece.line;
    try {
      for (const std::string& line : split_lines(piece.is_record ? "" : piece.text)) {
        encode(line);
        ++number;
      }
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): `number` is that line
    }
    refuse("{}, line {}: {}", piece.file->string(), number, error.what());
  }
}

// One thread reads the next round of text while the others encode this one.
void tokenize(TextPass pass, const Tokenizer& tokenizer, const Ids& between,
              const DataCache::Write& write) {
  const int64_t width = Tokens::width_for(tokenizer);
  std::vector<Tokenizer::Encode> encoders(thread_count());
  for (Tokenizer::Encode& encode : encoders) encode = tokenizer.encoder();

  const size_t round = 8 + 2 * encoders.size();
  std::vector<std::vector<Piece>> ahead = pass.next_tasks(round);
  for (bool is_first_round = true; !ahead.empty(); is_first_round = false) {
    const std::vector<std::vector<Piece>> tasks = std::exchange(ahead, {});
    std::vector<std::string> results(tasks.size());
    run_tasks(std::ssize(tasks) + 1, [&](int64_t task, int thread) {
      if (task == 0) {
        ahead = pass.next_tasks(round);
        return;
      }
      for (const Piece& piece : tasks[task - 1]) {
        const bool is_first = is_first_round && &piece == tasks[0].data();
        if (piece.starts_document && !is_first) Tokens::pack(between, width, results[task - 1]);
        const bool continues = tokenizer.is_foreign() && !piece.starts_document && !is_first;
        Tokens::pack(encode_piece(piece, encoders[thread], continues), width, results[task - 1]);
      }
    });
    for (const std::string& bytes : results) write(bytes);
    pass.tick();
  }
}

class TextSource : public RunningText {
 public:
  TextSource(const Paths& paths, const DataFiles& files, const DataConfig& config)
      : files_(files), config_(config), cache_(paths, files, config) {
    const auto make = [&](const DataCache::Write& write) { write(take_survey().json()); };
    survey_ = Survey::from_json(cache_.get("survey", make).read());
    description_ = describe(files) + ", " + survey_.tally.text(survey_.units);
  }

  Tokenizer learn_bpe(int64_t end, int64_t size) const override {
    const StoredBytes json =
        cache_.get(fmt::format("bpe {} {}", end, size), [&](const DataCache::Write& write) {
          const std::vector<std::string> texts = sample(end);
          write(Tokenizer::bpe(train_bpe({texts.begin(), texts.end()}, size)).json());
        });
    return {json.read(), "the token cache"};
  }

  void visit_texts(const Tokenizer::VisitText& visit) const override {
    TextPass pass(files_, config_, "listing the words");
    while (const std::optional<Piece> piece = pass.next()) visit(piece->text);
  }

  int64_t validation_start(const DataConfig& config) const override {
    const int64_t unit = Source::validation_start(config);
    if (config.tokenizer != "word") return unit;
    const std::string rest =
        TextPass(files_, config_, "reading", unit).next().value_or(Piece()).text;
    return unit +
           std::ranges::count_if(rest.substr(0, rest.find_first_of(" \t\n")), starts_character);
  }

  Tokens tokens(const Split& split, const Tokenizer& tokenizer, const Ids& between) const override {
    const StoredBytes bytes = cache_.get(
        fmt::format("tokens {} {} {} {}", split.begin, split.end, fmt::join(between, ","),
                    tokenizer.json()),
        [&](const DataCache::Write& write) {
          const char* activity =
              split.begin == 0 ? "tokenizing" : "tokenizing the validation split";
          tokenize({files_, config_, activity, split.begin, split.end}, tokenizer, between, write);
        });
    Tokens tokens;
    tokens.append({bytes, Tokens::width_for(tokenizer)});
    return tokens;
  }

 private:
  Survey take_survey() const {
    Survey survey;
    Alphabet alphabet;
    TextPass pass(files_, config_, "reading");
    while (const std::optional<Piece> piece = pass.next()) {
      if (piece->starts_document)
        survey.fingerprint = checksum(bytes_of_number(survey.bytes), survey.fingerprint);
      survey.fingerprint = checksum(piece->text, survey.fingerprint);
      survey.bytes += std::ssize(piece->text);
      alphabet.add(piece->text);
    }
    survey.units = pass.position();
    survey.tally = pass.tally();
    survey.alphabet = alphabet.text();
    return survey;
  }

  // All of a small text, or pieces spread evenly over a large one.
  std::vector<std::string> sample(int64_t end) const {
    const double bytes = static_cast<double>(survey_.bytes) * static_cast<double>(end) /
                         static_cast<double>(survey_.units);
    std::vector<std::string> texts;
    double owed = 0;
    TextPass pass(files_, config_, "sampling for the BPE", 0, end);
    while (std::optional<Piece> piece = pass.next()) {
      const auto size = static_cast<double>(piece->text.size());
      owed += size * kBpeSampleBytes / bytes;
      if (owed <= 0) continue;
      owed -= size;
      texts.push_back(std::move(piece->text));
    }
    return texts;
  }

  DataFiles files_;
  DataConfig config_;
  DataCache cache_;
};

}  // namespace

std::shared_ptr<Source> open_text(const Paths& paths, const DataFiles& files,
                                  const DataConfig& config) {
  return std::make_shared<TextSource>(paths, files, config);
}

}  // namespace tapeformer
