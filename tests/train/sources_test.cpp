// data.weights and data.deduplicate.

#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <set>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/text.h"
#include "train/models/loading.h"
#include "train/runs/preview.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class Sources : public FolderTest {
 protected:
  // The three have no letter in common.
  Sources() {
    write("big/1.txt", letters("abc", 2000));
    write("big/2.txt", letters("cba", 1000));
    write("small.txt", letters("xy", 400));
    write("watched.txt", letters("01", 300));
  }
  static std::string letters(const std::string& alphabet, int count) {
    Random random = Random(count).fork(alphabet);
    std::string text;
    for (int i = 0; i < count; ++i) text += alphabet[random.below(std::ssize(alphabet))];
    return text;
  }
  Request config(const std::string& data, const Strings& overrides = {}) const {
    return load_config(write("c.yaml", "extends: tiny.yaml\ndata: {" + data + "}"), overrides);
  }
  Tensor weights(const std::string& folder) const {
    return load_transformer(open_model(at(folder) / "last.ckpt"))->parameters().values();
  }
  void write_rows(const std::string& name, const Strings& texts) const {
    std::string rows;
    for (const std::string& text : texts) rows += Json{{"text", text}}.dump() + "\n";
    write(name, rows);
  }
  static Strings documents_in(const Split& split) {
    const Tokens tokens =
        dynamic_cast<const RunningText&>(*split.source).tokens(split, Tokenizer::bytes(), {'\n'});
    return split_lines(Tokenizer::bytes().decode(tokens.read(0, tokens.size())));
  }

  const std::string mixed_ = "path: [big, watched.txt, small.txt], weights: [1, 0, 3]";

 private:
  fs::path file_ = write_tiny_config();
};

TEST_F(Sources, EachGetsItsShareOfTheRowsAndNoWindowMixesThem) {
  for (const int64_t batch : {1, 7}) {
    const RunSetup run = declare_run(resolve(config(mixed_)));
    std::map<std::string, int64_t> rows;
    for (int64_t step = 1; step <= 700 / batch; ++step) {
      for (const Example& example : run.training->draw(5, step, batch)) {
        const std::string text = run.task->tokenizer().decode(example.tokens);
        for (const char* alphabet : {"abc", "01", "xy"})
          rows[alphabet] += text.find_first_not_of(alphabet) == std::string::npos ? 1 : 0;
      }
    }
    EXPECT_NEAR(rows["abc"], 175, 3);
    EXPECT_EQ(rows["abc"] + rows["xy"], 700);
  }
}

TEST_F(Sources, EachHasItsOwnLossAndValLossIsTheirWeightedMean) {
  config(mixed_);
  const Outcome outcome = shell("tapeformer train c.yaml --out a");
  EXPECT_THAT(outcome.err, HasSubstr("3,330 tokens for training and 370 for validation; 0.384 "
                                     "passes\n  big: 25% of the batches; 2,700 tokens for training "
                                     "and 300 for validation; 0.119 passes\n"));
  for (const Metrics& line : read_metrics(at("a"))) {
    if (!line.val_loss) continue;
    EXPECT_NEAR(
        *line.val_loss,
        0.25 * line.val_metrics.at("loss/big") + 0.75 * line.val_metrics.at("loss/small.txt"),
        1e-12);
  }
  const Summary summary = read_summary(at("a")).value();
  for (const std::string name : {"small.txt", "watched.txt"}) {
    const std::string text = read(name);
    write("end.txt", text.substr(text.size() * 9 / 10));
    const Json alone = Json::parse(shell("tapeformer eval a --data end.txt --json").out);
    EXPECT_NEAR(summary.val_metrics.at("loss/" + name), alone["loss"], 1e-6);
    EXPECT_NEAR(summary.val_metrics.at("bits_per_byte/" + name), alone["bits_per_byte"], 1e-6);
    EXPECT_THAT(read("a/report.html"), HasSubstr("<td>" + name + "</td>"));
  }
  EXPECT_NEAR(Json::parse(shell("tapeformer eval a --json").out)["loss"], *summary.val_loss, 1e-6);
  EXPECT_NEAR(*summary.baseline_loss, 0.25 * std::log(3) + 0.75 * std::log(2), 0.03);
}

TEST_F(Sources, AMixResumesToTheSameBitsAndKeepsItsWeights) {
  train(config(mixed_), {at("whole")});
  train(config(mixed_), {.folder = at("a"), .stop_after = 7});
  EXPECT_THAT(message_of([&] {
                train(config(mixed_, {"data.weights=[1, 1, 1]"}),
                      {.folder = at("a"), .resume = true});
              }),
              HasSubstr("data.weights was"));
  train(config(mixed_), {.folder = at("a"), .resume = true});
  EXPECT_EQ(largest_difference(weights("a"), weights("whole")), 0);
}

TEST_F(Sources, WeightsThatCannotApplyAreRefusedByName) {
  write("copy.txt", read("small.txt"));
  for (const auto& [setting, cause] : std::vector<std::pair<std::string, std::string>>{
           {"data.weights=[1, 2]", "has 2 numbers, but data.path names 3 sources"},
           {"data.weights=[1, -2, 1]", "but found '-2'"},
           {"data.weights=[0, 0, 0]", "are all 0"},
           {"train.epochs=2", "train.epochs cannot apply"},
           {"objective.kind=pairs", "reads rows"},
           {fmt::format("data.path=[{0}/big, {0}/small.txt, {0}/copy.txt]", at(".").string()),
            "copy.txt has no text of its own"}}) {
    EXPECT_THAT(message_of([&, own = setting] { preview_run(config(mixed_, {own}), 1); }),
                AllOf(HasSubstr("data.weights"), HasSubstr(cause)));
  }
}

TEST_F(Sources, TokenFilesMixAndValidationFilesPairWithThem) {
  for (const auto& [name, text] :
       std::map<std::string, std::string>{{"a/t.bin", letters("ab", 99)},
                                          {"b/t.bin", letters("xy", 50)},
                                          {"a/v.bin", letters("ab", 9)},
                                          {"b/v.bin", letters("xy", 5)}}) {
    const std::vector<uint16_t> ids(text.begin(), text.end());
    write(name, std::string(bytes_of(std::span(ids))));
  }
  const auto sources = [&](const std::string& validation) {
    const std::string data = "path: [a/t.bin, b/t.bin], weights: [1, 1], validation_path: ";
    Strings found;
    const OrderedJson preview = preview_run(config(data + validation, {"model.context=4"}), 2);
    for (const OrderedJson& source : preview["sources"])
      found.push_back(source["name"].dump() + source["tokens"].dump() + " " +
                      source["validation_tokens"].dump());
    return found;
  };
  EXPECT_THAT(sources("[a/v.bin, b/v.bin]"), ElementsAre("\"a/t.bin\"99 9", "\"b/t.bin\"50 5"));
  EXPECT_THAT(sources("a/v.bin"), ElementsAre("\"a/t.bin\"99 null", "\"b/t.bin\"50 null"));
  EXPECT_THAT(sources("null"), ElementsAre("\"a/t.bin\"89 10", "\"b/t.bin\"45 5"));
}

TEST_F(Sources, EveryDistinctDocumentIsInExactlyOneSplitOfItsFirstSource) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    std::set<std::string> seen;
    std::vector<std::multiset<std::string>> own(3);
    Strings names;
    int64_t duplicates = 0;
    for (int source = 0; source < 3; ++source) {
      Strings texts;
      for (int i = 0; i < 40; ++i) {
        texts.push_back(std::to_string(random.below(150)));
        if (seen.insert(texts.back()).second) {
          own[source].insert(texts.back());
        } else {
          ++duplicates;
        }
      }
      write_rows(names.emplace_back(fmt::format("{}.jsonl", source)), texts);
    }
    if (seed < 2) {  // a packed file goes through the cache
      ASSERT_EQ(shell("gzip -f 1.jsonl").status, 0);
      names[1] += ".gz";
    }
    const Request request =
        config(fmt::format("path: [{}], weights: [1, 1, 1]", fmt::join(names, ", ")));
    for (int time = 0; time < 2; ++time) {
      const Notes notes;
      const Corpus corpus = read_corpus(request);
      EXPECT_THAT(notes.text,
                  HasSubstr(fmt::format("left out {} duplicate documents", duplicates)));
      for (int source = 0; source < 3; ++source) {
        std::multiset<std::string> found;
        for (const Split& split : {corpus.training, corpus.validation}) {
          const Split::Part& part = split.parts.at(source);
          for (const std::string& text : documents_in({"", split.source, part.begin, part.end}))
            found.insert(text);
        }
        EXPECT_EQ(found, own[source]) << seed;
      }
    }
  }
}

TEST_F(Sources, DuplicatesChangeNothingUnlessTheyAreKeptAndTextsOfOneChecksumAreNone) {
  Strings clean = {"plumless", "buckeroo"};  // these have one CRC-32
  Strings dirty;
  for (int i = 0; i < 60; ++i) clean.push_back(letters("abcdef", 10 + i));
  for (size_t i = 0; i < clean.size(); ++i) dirty.insert(dirty.end(), {clean[i], clean[i / 2]});
  write_rows("clean.jsonl", clean);
  write_rows("dirty.jsonl", dirty);
  train(config("path: clean.jsonl, deduplicate: false"), {at("clean")});
  train(config("path: dirty.jsonl"), {at("dirty")});
  EXPECT_EQ(largest_difference(weights("clean"), weights("dirty")), 0);

  write_rows("same.jsonl", Strings(50, "one text"));
  EXPECT_THAT(message_of([&] { train(config("path: same.jsonl"), {at("same")}); }),
              HasSubstr("data.deduplicate drops) has 7 tokens"));

  // A run from before the key has none in its files, and resumes with its duplicates.
  train(config("path: dirty.jsonl, deduplicate: false"), {at("kept")});
  EXPECT_GT(largest_difference(weights("clean"), weights("kept")), 0);
  EXPECT_FALSE(stored_config("seed: 1", "an early run").data.deduplicate);
  train(config("path: dirty.jsonl, deduplicate: false"), {.folder = at("old"), .stop_after = 7});
  train(config("path: dirty.jsonl"), {.folder = at("old"), .resume = true});
  EXPECT_EQ(largest_difference(weights("old"), weights("kept")), 0);
}

}  // namespace
}  // namespace tapeformer
