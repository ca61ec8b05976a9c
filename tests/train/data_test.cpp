#include <numeric>
#include <set>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

using namespace std::string_literals;

const std::string& awkward_text() {
  static const std::string text = "nul\0 \xC2\x85 \"quoted\" back\\slash 🙂 Привет\r\t\n"s;
  return text;
}

TEST(Tokenizer, EveryKindRoundTripsAndStreamsWholeCharacters) {
  const std::string& text = awkward_text();
  for (const Tokenizer& built : {Tokenizer::characters({text}), Tokenizer::bytes(),
                                 Tokenizer::bpe(train_bpe({text, text}, 270))}) {
    const Tokenizer tokenizer(built.json(), "stored");
    Utf8Stream stream;
    std::string streamed;
    for (const int32_t id : tokenizer.encode(text)) {
      const std::string piece = stream.feed(tokenizer.bytes_of(id));
      EXPECT_EQ(valid_utf8(piece), piece);
      streamed += piece;
    }
    EXPECT_EQ(streamed + stream.finish(), text);
  }
  EXPECT_THAT(Tokenizer::bytes().encode("Aé"), ElementsAre(65, 0xC3, 0xA9));
  EXPECT_EQ(Tokenizer::bytes().decode(Ids{0xA9, 65, 0xC3}), "\uFFFDA\uFFFD");
}

TEST(Tokenizer, NamesAnUnknownCharacter) {
  EXPECT_THAT(message_of([] { Tokenizer::characters({"ab"}).encode("aж"); }),
              HasSubstr("'ж' (U+0436)"));
}

TEST(Tokenizer, IdsPast16BitsDoNotWrap) {
  std::string text;
  for (char32_t i = 0; i <= 70'000; ++i) text += to_utf8(0x10000 + i);
  const Tokenizer tokenizer = Tokenizer::characters({text});
  const Ids ids = {65'535, 65'536, 70'000};
  EXPECT_EQ(tokenizer.encode(tokenizer.decode(ids)), ids);
  EXPECT_EQ(tokenizer.bytes_of(70'000), to_utf8(0x10000 + 70'000));
}

TEST(Tokenizer, RefusesWhatItWouldEncodeDifferently) {
  const auto refusal = [](const std::string& pointer, const Json& value) {
    Json document = Json::parse(Tokenizer::bytes().json());
    document[Json::json_pointer(pointer)] = value;
    return message_of([&] { Tokenizer::adopt(document.dump(), "t.json"); });
  };
  EXPECT_THAT(refusal("/model/type", "Unigram"),
              HasSubstr("t.json: a tokenizer with the model Unigram is left to"));
  EXPECT_THAT(refusal("/pre_tokenizer/type", "Metaspace"), HasSubstr("pip install dist/"));
  EXPECT_THAT(refusal("/model/vocab/a", 1'000'000'000), HasSubstr("outside its 256 tokens"));
  EXPECT_THAT(refusal("/model/merges/0", "a b"), HasSubstr("needs the token 'ab'"));
  EXPECT_THAT(message_of([] { Tokenizer(std::string(100'000, '['), "t.json"); }),
              HasSubstr("may nest"));
}

// Counts every pair afresh before each merge.
TEST(Bpe, TrainingAndEncodingMatchTheNaiveAlgorithm) {
  Random random(1);
  std::string text;
  std::vector<Ids> words(200);
  for (Ids& word : words) {
    word = {' '};
    for (int64_t n = random.below(8); n >= 0; --n)
      word.push_back('a' + static_cast<int32_t>(random.below(3)));
    text.append(word.begin(), word.end());
  }
  const BpeVocabulary trained = train_bpe({text}, 290);
  ASSERT_EQ(trained.tokens.size(), 290U);
  for (const std::pair<int32_t, int32_t>& merge : trained.merges) {
    std::map<std::pair<int32_t, int32_t>, int> counts;
    for (const Ids& word : words) {
      for (size_t i = 0; i + 1 < word.size(); ++i) ++counts[{word[i], word[i + 1]}];
    }
    ASSERT_EQ(merge,
              std::ranges::max_element(counts, {}, [](const auto& c) { return c.second; })->first);
    const auto token = std::ranges::find(
        trained.tokens, trained.tokens[merge.first] + trained.tokens[merge.second]);
    for (Ids& word : words) {
      for (int64_t i = 0; i + 1 < std::ssize(word); ++i) {
        if (std::pair(word[i], word[i + 1]) != merge) continue;
        word[i] = static_cast<int32_t>(token - trained.tokens.begin());
        word.erase(word.begin() + i + 1);
      }
    }
  }
  Ids expected;
  for (const Ids& word : words) expected.insert(expected.end(), word.begin(), word.end());
  EXPECT_EQ(Tokenizer::bpe(trained).encode(text), expected);
}

class Data : public FolderTest {
 protected:
  Request config(const std::string& yaml) const { return load_config(write("c.yaml", yaml)); }
  std::unique_ptr<Dataset> split(const std::string& yaml,
                                 Split Corpus::*part = &Corpus::training) const {
    const Request settings = config(yaml);
    const Corpus corpus = read_corpus(settings);
    return make_task(settings, make_tokenizer(settings, corpus))->dataset(corpus.*part);
  }
  // Each as "source>target", shortest first.
  Strings pairs(const std::string& path) const {
    const Request settings = config("objective: {kind: pairs}\ndata: {path: " + path + "}");
    const Tokenizer tokenizer = with_tokens_for(settings, Tokenizer::bytes());
    const auto data =
        make_task(settings, tokenizer)->dataset(open_data(settings.data.path, settings));
    Strings texts;
    for (int64_t i = 0; i < data->size(); ++i) {
      Ids ids = data->at(i).tokens;
      std::ranges::replace(ids, SpecialTokens(tokenizer).separator, int32_t{'>'});
      texts.push_back(tokenizer.decode(ids));
    }
    return texts;
  }
};

TEST_F(Data, TextIsTheSameHoweverItWasSaved) {
  EXPECT_EQ(read_text(write("a", "\xEF\xBB\xBFone\r\ntwo\r\n")), "one\ntwo\n");
  EXPECT_EQ(read_text(write("a", "one\ntwo")), "one\ntwo");
  EXPECT_EQ(read_text(write("a", awkward_text())), awkward_text());
  EXPECT_EQ(read_text(write("a", "ok \xE4\xE0"), "windows-1251"), "ok да");
  EXPECT_EQ(read_text(write("a", "\xFF\xFEo\0k\0\r\0\n\0"s), "utf-16"), "ok\n");
}

TEST_F(Data, AWrongEncodingIsNamedWithItsOffset) {
  EXPECT_THAT(message_of([&] { read_text(write("ru.txt", "ok \xE4\xE0")); }),
              AllOf(HasSubstr("ru.txt: the byte 0xE4 at offset 3"), HasSubstr("data.encoding")));
  EXPECT_THAT(message_of([&] { read_text(write("wide.txt", "\xFF\xFEo\0"s)); }),
              HasSubstr("offset 0"));
}

TEST_F(Data, AContextOf64Needs65Tokens) {
  const std::string yaml = "data: {path: a.txt, validation_path: v.txt}";
  write("v.txt", "aa");
  write("a.txt", "");
  EXPECT_THAT(message_of([&] { split(yaml); }), HasSubstr("a.txt is empty: it has 0 tokens"));
  write("a.txt", std::string(64, 'a'));
  EXPECT_THAT(
      message_of([&] { split(yaml); }),
      AllOf(HasSubstr("the training split of"), HasSubstr("has 64 tokens, and needs at least 65")));
  write("a.txt", std::string(65, 'a'));
  EXPECT_EQ(count_targets(split(yaml)->draw(1, 1, 3)), 3 * 64);
  write("a.txt", std::string(100, 'a'));
  EXPECT_THAT(message_of([&] { split("data: {path: a.txt}", &Corpus::validation); }),
              AllOf(HasSubstr("the validation split of"), HasSubstr("has 10 tokens")));
}

TEST_F(Data, TheEndIsHeldOutAndItsWindowsScoreEveryTokenOnce) {
  write("texts/1.txt", "абвгдеabcdжз0123456789");
  write("texts/.hidden", "x");
  const std::string yaml = "data: {path: texts, validation_fraction: 0.45}\nmodel: {context: 4}";
  const Corpus corpus = read_corpus(config(yaml));
  EXPECT_EQ(corpus.training.end, 12);
  const Tokenizer tokenizer = make_tokenizer(config(yaml), corpus);
  const auto validation = split(yaml, &Corpus::validation);
  Strings targets;
  for (int64_t i = 0; i < validation->size(); ++i)
    targets.push_back(tokenizer.decode(validation->at(i).targets));
  EXPECT_THAT(targets, ElementsAre("1234", "5678", "9"));
}

TEST_F(Data, PairsStayAlignedInEveryForm) {
  write("a.en", "\xEF\xBB\xBFone\r\n\r\nthree");
  write("a.de", "eins\nzwei\ndrei\n\n");
  write("a.jsonl", R"({"source": "one", "target": "eins"})"
                   "\r\n\r\n"
                   R"({"target": "x", "source": "y"})");
  EXPECT_THAT(pairs("[a.en, a.de]"), ElementsAre(">zwei", "one>eins", "three>drei"));
  EXPECT_THAT(pairs("a.jsonl"), ElementsAre("y>x", "one>eins"));
  write("a.de", "1\n2\n3\n4\n");
  EXPECT_THAT(message_of([&] { pairs("[a.en, a.de]"); }),
              AllOf(HasSubstr("has 3 lines"), HasSubstr("has 4")));
  write("a.jsonl", "\n{\"prompt\": \"x\"}");
  EXPECT_THAT(message_of([&] { pairs("a.jsonl"); }),
              HasSubstr("a.jsonl has no column for the source: it has \"prompt\""));
}

TEST_F(Data, AnEpochHasEveryPairThatFitsInBatchesOfLikeLength) {
  std::string lines;
  for (size_t length = 1; length <= 14; ++length) lines += std::string(length, 'a') + "\n";
  write("a", lines);
  write("v", "v");
  Notes notes;
  const auto data = split(
      "model: {family: encoder_decoder, context: 13}\nobjective: {kind: pairs}\n"
      "data: {path: [a, a], validation_path: [v, v]}");
  EXPECT_THAT(notes.text, AllOf(HasSubstr("2 of the 14 pairs"), HasSubstr("are left out")));
  std::set<size_t> seen;
  for (int step = 5; step <= 8; ++step) {
    const std::vector<Example> batch = data->draw(1, step, 3);
    EXPECT_EQ(batch.back().tokens.size() - batch.front().tokens.size(), 2U);
    for (const Example& example : batch) seen.insert(example.tokens.size());
  }
  EXPECT_EQ(seen.size(), 12U);
}

class Objectives : public Data {
 protected:
  const TextTask& make(const std::string& yaml) {
    const Request settings = config(yaml);
    tokenizer = with_tokens_for(settings, Tokenizer::bytes());
    task = make_task(settings, tokenizer);
    return dynamic_cast<const TextTask&>(*task);
  }
  static Ids counting(int64_t length) {
    Ids ids(length);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  Tokenizer tokenizer = Tokenizer::bytes();
  std::shared_ptr<const Task> task;
};

TEST_F(Objectives, MaskedChooses15PercentAndNeverASpecialToken) {
  const TextTask& objective = make("model: {family: encoder, context: 140}");
  const int32_t mask = SpecialTokens(tokenizer).mask;
  Ids text = counting(100);
  text.insert(text.end(), 40, mask);
  double masked = 0;
  double kept = 0;
  for (int seed = 0; seed < 200; ++seed) {
    const Example example = objective.from_text(text, Random(seed));
    ASSERT_EQ(count_targets({&example, 1}), 15);
    for (size_t i = 0; i < text.size(); ++i) {
      const bool chosen = example.targets[i] != kNoTarget;
      ASSERT_TRUE(chosen ? i < 100 && example.targets[i] == text[i] : example.tokens[i] == text[i]);
      masked += chosen && example.tokens[i] == mask ? 1 : 0;
      kept += chosen && example.tokens[i] == text[i] ? 1 : 0;
    }
  }
  EXPECT_NEAR(masked / 3000, 0.8, 0.025);
  EXPECT_NEAR(kept / 3000, 0.1, 0.02);
}

TEST_F(Objectives, SpanCorruptionHasT5sSizesAndLosesNothing) {
  // The hidden tokens, their spans, and the lengths of the source and the target.
  const auto sizes = [&](int64_t tokens) {
    const Example example =
        make("model: {family: encoder_decoder}").from_text(Ids(tokens), Random(1));
    const int64_t noise = std::ranges::count(example.targets, 0);
    const int64_t target = std::ssize(example.targets);
    return std::array{noise, target - noise - 1, std::ssize(example.source), target};
  };
  EXPECT_THAT(sizes(568), ElementsAre(85, 28, 512, 114));
  EXPECT_THAT(sizes(141), ElementsAre(21, 7, 128, 29));
  EXPECT_EQ(make("model: {family: encoder_decoder, context: 512}").window(), 568);
  const TextTask& objective = make("model: {family: encoder_decoder, context: 128}");
  EXPECT_EQ(objective.window(), 141);
  for (int length = 2; length <= 141; ++length) {
    const Example example = objective.from_text(counting(length), Random(length));
    EXPECT_EQ(example.targets[0], tokenizer.size() - 1);
    EXPECT_EQ(Ids(example.tokens.begin() + 1, example.tokens.end()),
              Ids(example.targets.begin(), example.targets.end() - 1));
    Ids restored;
    for (const int32_t id : example.source) {
      if (id < 256) restored.push_back(id);
      if (id < 256 || id == SpecialTokens(tokenizer).end) continue;
      for (auto next = std::ranges::find(example.targets, id) + 1; *next < 256; ++next)
        restored.push_back(*next);
    }
    ASSERT_EQ(restored, counting(length));
  }
}

TEST_F(Objectives, BlankInfillingPutsEachSpanAtItsMask) {
  const TextTask& objective = make("model: {family: prefix, span_positions: true, context: 64}");
  const SpecialTokens special(tokenizer);
  for (int seed = 0; seed < 200; ++seed) {
    const Ids text = counting(2 + seed % (objective.window() - 1));
    const Example example = objective.from_text(text, Random(seed));
    ASSERT_LE(example.tokens.size(), 64U);
    ASSERT_GE(count_targets({&example, 1}), 2);
    Ids restored;
    for (int32_t place = 0; place < example.prefix; ++place) {
      ASSERT_EQ(example.targets[place], kNoTarget);
      if (example.tokens[place] != special.mask) restored.push_back(example.tokens[place]);
      int32_t within = 0;
      for (size_t i = example.prefix; i < example.tokens.size(); ++i) {
        if (example.positions[i] != place) continue;
        ASSERT_EQ(example.span_positions[i], ++within);
        ASSERT_EQ(example.tokens[i], within == 1 ? special.span_start : restored.back());
        if (example.targets[i] != special.span_end) restored.push_back(example.targets[i]);
      }
    }
    ASSERT_EQ(restored, text);
  }
}

TEST_F(Objectives, OneStackScoresOnlyTheAnswerOrTheSuffix) {
  write("a.jsonl", R"({"source": "\u0001\u0002", "target": "\u0003"})");
  const Request settings = config("objective: {kind: pairs}\ndata: {path: a.jsonl}");
  const auto pairs = make_task(settings, with_tokens_for(settings, tokenizer));
  const Example pair = pairs->dataset(open_data(settings.data.path, settings))->at(0);
  const SpecialTokens& special = pairs->special();
  EXPECT_THAT(pairs->prompting().prompt({1, 2}).tokens, ElementsAre(1, 2, special.separator));
  EXPECT_THAT(pair.tokens, ElementsAre(1, 2, special.separator, 3));
  EXPECT_THAT(pair.targets, ElementsAre(kNoTarget, kNoTarget, 3, special.end));
  EXPECT_EQ(pair.prefix, 3);
  const TextTask& objective = make("model: {family: prefix, context: 4}");
  std::set<int32_t> prefixes;
  for (int seed = 0; seed < 50; ++seed) {
    const Example example = objective.from_text(counting(5), Random(seed));
    prefixes.insert(example.prefix);
    // A target inside the prefix would be one that the model can see.
    for (const int32_t target : example.targets)
      EXPECT_TRUE(target == kNoTarget || target >= example.prefix);
    EXPECT_EQ(count_targets({&example, 1}), 5 - example.prefix);
  }
  EXPECT_THAT(prefixes, ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace tapeformer
