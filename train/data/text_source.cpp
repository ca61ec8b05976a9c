// Running text of any size. Each pass streams it, and the cache keeps what the passes make.

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/tasks.h"
#include "train/data/cache.h"
#include "train/data/documents.h"
#include "train/data/holdout.h"
#include "train/io/progress.h"
#include "train/tokenizers/continuation.h"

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

// Fowler, Noll and Vo's hash. Like a checksum, it goes on from that of the text before.
uint32_t fnv_hash(std::string_view text, uint32_t hash) {
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 16'777'619U;
  return hash;
}

// One pass over some ranges of the characters, of which a document has at most one. It shows its
// progress.
class TextPass {
 public:
  TextPass(const DataFiles& files, const DataConfig& config, std::string activity,
           Ranges ranges = {{0, INT64_MAX}})
      : reader_(files, config), activity_(std::move(activity)), ranges_(std::move(ranges)) {}

  int64_t position() const { return position_; }
  const DocumentReader& reader() const { return reader_; }
  // Whether the last piece is the first of a range that begins inside a document.
  bool follows_cut() const { return follows_cut_; }

  // Shows the progress, and throws if a stop was asked for. Only a thread with a Listener does
  // either.
  void tick() const {
    check_for_stop();
    show_progress();
  }

  std::optional<Piece> next() {
    std::optional<Piece> piece;
    while (range_ < ranges_.size() && (piece = reader_.next())) {
      std::string& text = piece->text;
      const auto [begin, end] = ranges_[range_];
      const int64_t first = position_;
      position_ += std::ranges::count_if(text, [](char byte) { return starts_character(byte); });
      if (position_ >> 20 != first >> 20) tick();
      if (position_ <= begin) continue;
      if (position_ >= end) ++range_;
      if (position_ > end) text.resize(bytes_in(text, end - first));
      follows_cut_ = first < begin || (first == begin && !piece->starts_document);
      piece->starts_document |= follows_cut_;
      const std::string_view before =
          std::string_view(text).substr(0, bytes_in(text, begin - first));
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
    const int64_t end = ranges_.empty() ? 1 : ranges_.back().end;
    if (end == INT64_MAX)
      return show_status(
          fmt::format("{}: {} million characters", activity_, with_commas(position_ / 1'000'000)));
    const double share = static_cast<double>(std::min(position_, end)) / static_cast<double>(end);
    show_status(fmt::format("{}: {:.0f}%, {} left", activity_, 100 * share,
                            format_duration(seconds / share - seconds)));
  }

  DocumentReader reader_;
  std::string activity_;
  Ranges ranges_;
  size_t range_ = 0;
  int64_t position_ = 0;
  bool follows_cut_ = false;
  Stopwatch watch_;
};

// Where the tokenizer refuses a piece, this finds the line.
Ids encode_piece(const Piece& piece, const Tokenizer& tokenizer, const Tokenizer::Encode& encode,
                 bool continues) {
  try {
    return continues ? encode_continuation(piece.text, tokenizer, encode) : encode(piece.text);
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
        Tokens::pack(encode_piece(piece, tokenizer, encoders[thread], continues), width,
                     results[task - 1]);
      }
    });
    for (const std::string& bytes : results) write(bytes);
    pass.tick();
  }
}

class TextSource : public RunningText {
 public:
  TextSource(const Paths& paths, const DataFiles& files, const DataConfig& config)
      : files_(files),
        sources_(sources_of(paths, files, config)),
        config_(config),
        cache_(paths, files, config) {
    const auto make = [&](const DataCache::Write& write) { write(gather_stats()); };
    const std::string entry = cache_.get("survey and columns", make).read();
    const size_t line_end = entry.find('\n');
    stats_ = CorpusStats::from_json(entry.substr(0, line_end));
    const std::string unused = entry.substr(line_end + 1);
    description_ = describe(files) + (unused.empty() ? "" : " (unused: " + unused + ")") + ", " +
                   stats_.counts.text(stats_.units);
    text_size_ = stats_.units;

    std::optional<Documents> listed;  // it takes a pass, which the cache may save
    const ListDocuments all = [&]() -> const Documents& {
      if (!listed) listed = documents();
      return *listed;
    };
    if (!config.weights.empty())
      of_paths_ = cached_ranges("paths", [&] { return ranges_of_sources(all(), paths.size()); });
    Ranges duplicates;
    if (config.deduplicate)
      duplicates = cached_ranges("duplicates", [&] { return find_duplicates(all()); });
    if (!duplicates.empty()) {
      description_ += fmt::format("; left out {} of {} (data.deduplicate)",
                                  counted(std::ssize(duplicates), "duplicate document"),
                                  counted(units_in(duplicates), "character"));
    }
    set_aside(config.validation_fraction > 0 ? held_out(all) : Ranges(), std::move(duplicates));
  }

  int64_t validation_start(const DataConfig& /*config*/) const override {
    return holdout_.kept_size();
  }

  void leave_out_copies_of(const Source& training) override {
    const auto* other = dynamic_cast<const TextSource*>(&training);
    if (other == nullptr) return;
    const Ranges copies = cached_ranges(
        fmt::format("copies of {} {}", other->stats_.fingerprint, other->stats_.units),
        [&] { return find_copies(documents(), other->documents()); });
    if (copies.empty()) return;
    description_ +=
        fmt::format("; left out {} that training has too", counted(std::ssize(copies), "document"));
    set_aside(copies);
    stats_.units = holdout_.kept_size();
  }

  std::vector<int64_t> starts_of_paths(const Split& split) const override {
    return holdout_.starts_of(of_paths_, split);
  }

  Tokenizer learn_bpe(int64_t end, int64_t size, BpePattern pattern) const override {
    const StoredBytes json = cache_.get(
        fmt::format("bpe {} {} {} {}", stats_.fingerprint, end, size, static_cast<int>(pattern)),
        [&](const DataCache::Write& write) {
          const std::vector<std::string> texts = sample(end);
          write(Tokenizer::bpe(train_bpe({texts.begin(), texts.end()}, size, pattern)).json());
        });
    return {json.read(), "the token cache"};
  }

  void visit_texts(const Tokenizer::VisitText& visit) const override {
    TextPass pass(files_, config_, "listing the words");
    while (const std::optional<Piece> piece = pass.next()) visit(piece->text);
  }

  Tokens tokens(const Split& split, const Tokenizer& tokenizer, const Ids& between) const override {
    const StoredBytes bytes = cache_.get(
        fmt::format("tokens {} {} {} {} {}", stats_.fingerprint, split.begin, split.end,
                    fmt::join(between, ","), tokenizer.json()),
        [&](const DataCache::Write& write) { tokenize_split(split, tokenizer, between, write); });
    Tokens tokens;
    tokens.append({bytes, Tokens::width_for(tokenizer)});
    return tokens;
  }

 private:
  using ListDocuments = std::function<const Documents&()>;

  // A split may be one source of many, so the files of those before it are not even read.
  void tokenize_split(const Split& split, const Tokenizer& tokenizer, const Ids& between,
                      const DataCache::Write& write) const {
    Ranges places = holdout_.places_of({split.begin, split.end});
    DataFiles files = files_;
    if (!of_paths_.empty() && !places.empty()) {
      const auto own = std::ranges::upper_bound(of_paths_, places[0].begin, {}, &Range::end);
      const auto earlier = std::ranges::lower_bound(sources_, own - of_paths_.begin());
      files.erase(files.begin(), files.begin() + (earlier - sources_.begin()));
      for (Range& place : places) place = {place.begin - own->begin, place.end - own->begin};
    }
    const bool is_held_out = split.end > holdout_.kept_size();
    tokenize({files, config_, is_held_out ? "tokenizing the validation split" : "tokenizing",
              std::move(places)},
             tokenizer, between, write);
  }

  // Two lines: the statistics as JSON, and the names of the unused columns.
  std::string gather_stats() const {
    CorpusStats stats;
    Alphabet alphabet;
    TextPass pass(files_, config_, "reading");
    while (const std::optional<Piece> piece = pass.next()) {
      if (piece->starts_document)
        stats.fingerprint = checksum(bytes_of_number(stats.bytes), stats.fingerprint);
      stats.fingerprint = checksum(piece->text, stats.fingerprint);
      stats.bytes += std::ssize(piece->text);
      alphabet.add(piece->text);
    }
    stats.units = pass.position();
    stats.counts = pass.reader().counts();
    stats.alphabet = alphabet.text();
    const std::set<std::string>& unused = pass.reader().unused_columns();
    return stats.json() + "\n" + list_of_names({unused.begin(), unused.end()});
  }

  Documents documents() const {
    // Such a file may be very large, and its statistics say all that is needed.
    if (files_.size() == 1 && !files_[0].holds_rows())
      return {{text_size_, stats_.fingerprint, sources_[0]}};
    Documents documents;
    TextPass pass(files_, config_, "listing the documents");
    size_t file = 0;
    for (int64_t first = 0; const std::optional<Piece> piece = pass.next();
         first = pass.position()) {
      while (piece->file != &files_[file].path) ++file;
      if (piece->starts_document) {  // its checksum is the fingerprint that it would have alone
        documents.push_back(
            {0, checksum(bytes_of_number(int64_t{0})), sources_[file], piece->is_record});
      }
      documents.back().size += pass.position() - first;
      documents.back().checksum = checksum(piece->text, documents.back().checksum);
      documents.back().hash = fnv_hash(piece->text, documents.back().hash);
    }
    return documents;
  }

  // It is measured in characters, so that every tokenizer gets the same validation text.
  Ranges held_out(const ListDocuments& list) const {
    const double fraction = config_.validation_fraction;
    const bool keeps_words = config_.tokenizer == "word";
    const bool wants_end = config_.holds_out_end && files_.size() == 1;
    const std::string recipe = fmt::format("held out {} {} {}{}", fraction, keeps_words, wants_end,
                                           config_.weights.empty() ? "" : " by weights");
    return cached_ranges(recipe, [&] {
      const Documents& all = list();
      Ranges ranges = choose_held_out({{text_size_}}, fraction);
      if (!wants_end || has_copies_across(all, ranges)) ranges = choose_held_out(all, fraction);
      return keeps_words ? with_whole_words(ranges) : ranges;
    });
  }

  // Moves each cut that is inside a document to the end of its word.
  Ranges with_whole_words(Ranges ranges) const {
    TextPass pass(files_, config_, "reading", ranges);
    auto range = ranges.begin();
    while (const std::optional<Piece> piece = pass.next()) {
      if (pass.follows_cut()) {
        const std::string word = piece->text.substr(0, piece->text.find_first_of(" \t\n"));
        range->begin += std::ranges::count_if(word, starts_character);
      }
      if (pass.position() >= range->end) ++range;
    }
    std::erase_if(ranges, [](const Range& part) { return part.begin == part.end; });
    return ranges;
  }

  Ranges cached_ranges(const std::string& recipe, const std::function<Ranges()>& find) const {
    const auto make = [&](const DataCache::Write& write) {
      const Ranges found = find();
      write(bytes_of(std::span(found)));
    };
    const std::string bytes = cache_.get(recipe, make).read();
    Ranges ranges(bytes.size() / sizeof(Range));
    bytes.copy(reinterpret_cast<char*>(ranges.data()), ranges.size() * sizeof(Range));
    return ranges;
  }

  void set_aside(const Ranges& held_out, Ranges dropped = {}) {
    holdout_ = Holdout(text_size_, held_out, std::move(dropped));
    stats_.units = holdout_.size();
    stats_.fingerprint = holdout_.fingerprint(stats_.fingerprint);
  }

  // All of a small text, or pieces spread evenly over a large one.
  std::vector<std::string> sample(int64_t end) const {
    const double bytes = static_cast<double>(stats_.bytes) * static_cast<double>(end) /
                         static_cast<double>(text_size_);
    std::vector<std::string> texts;
    double owed = 0;
    TextPass pass(files_, config_, "sampling for the BPE", holdout_.places_of({0, end}));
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
  std::vector<int32_t> sources_;
  DataConfig config_;
  DataCache cache_;
  int64_t text_size_ = 0;  // in characters, with those that are left out
  Ranges of_paths_;        // under data.weights, where each lies in the text
  Holdout holdout_;
};

}  // namespace

std::shared_ptr<Source> open_text(const Paths& paths, const DataFiles& files,
                                  const DataConfig& config) {
  return std::make_shared<TextSource>(paths, files, config);
}

}  // namespace tapeformer
