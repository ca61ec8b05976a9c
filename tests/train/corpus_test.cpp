// Data that is too large to read at once, and the forms that it comes in.

#include "train/data/corpus.h"

#include <fmt/format.h>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/data/source.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

class LargeData : public FolderTest {
 protected:
  Config config_for(const std::string& data) const {
    return load_config(write("c.yaml", "model: {context: 512}\ndata: {" + data + "}"));
  }

  // All the ids of data.path, as training would read them.
  Ids ids_of(const std::string& data, const Tokenizer& tokenizer = Tokenizer::bytes()) const {
    const Config config = config_for(data);
    const auto windows = make_task(config, tokenizer)
                             ->dataset(open_data(config.data.path, config), Need::kAnyTarget);
    Ids ids = {windows->at(0).tokens[0]};
    for (int64_t i = 0; i < windows->size(); ++i) {
      const Ids targets = windows->at(i).targets;
      ids.insert(ids.end(), targets.begin(), targets.end());
    }
    return ids;
  }

  std::string text_of(const std::string& data) const {
    return Tokenizer::bytes().decode(ids_of(data));
  }

  Paths cache_entries() const {
    Paths entries;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(at("cache"))) {
      if (entry.path().extension() == ".cache") entries.push_back(entry);
    }
    std::ranges::sort(entries, {}, [](const fs::path& file) { return fs::file_size(file); });
    return entries;
  }

  void write_gzip(const std::string& name, const std::string& text) const {
    write(name, text);
    ASSERT_EQ(shell("gzip -f " + name).status, 0);
  }
};

TEST_F(LargeData, PiecesAndThreadsGiveTheIdsOfTheWholeText) {
  std::string text;
  for (int i = 0; i < 12; ++i) text += sample_text(2000, i) + "Привет,  мир 🙂\n\n\n";
  const Tokenizer tokenizer = Tokenizer::bpe(train_bpe({text.substr(0, 9000)}, 300));
  std::string saved = "\xEF\xBB\xBF";
  for (const char letter : text) saved += letter == '\n' ? "\r\n" : std::string(1, letter);
  write("моя книга.txt", saved);
  EXPECT_TRUE(ids_of("path: моя книга.txt", tokenizer) == tokenizer.encode(text));
}

TEST_F(LargeData, ACharacterOrLineEndAcrossTwoBlocksIsWhole) {
  for (size_t before = 65'530; before < 65'537; ++before) {
    const std::string start(before, 'a');
    EXPECT_TRUE(read_text(write("a", start + "\r\n🙂\r")) == start + "\n🙂\r") << before;
  }
}

TEST_F(LargeData, DocumentsAreTheSameInEveryFormAndEndTokensSeparateThem) {
  const Tokenizer tokenizer = Tokenizer::bytes().with_special_tokens({"<|endoftext|>"});
  const Ids expected = tokenizer.encode("one\n<|endoftext|>два");
  write("folder/1.txt", "one\n");
  write_gzip("folder/2.txt", "два");
  const std::string records =
      "{\"text\": \"one\\n\", \"id\": 1}\r\n\r\n{\"text\": \"\"}\n{\"text\": \"два\"}";
  write("a.jsonl", "\xEF\xBB\xBF" + records);
  write_gzip("b.jsonl", records);
  write("c.json", "{\"body\": \"one\\n\"}\n{\"body\": \"\\u0434\\u0432\\u0430\"}\n");
  for (const char* data : {"folder", "a.jsonl", "b.jsonl.gz", "c.json, text_field: body"}) {
    EXPECT_EQ(ids_of(std::string("path: ") + data, tokenizer), expected) << data;
  }
  EXPECT_EQ(text_of("path: folder"), "one\nдва");
}

TEST_F(LargeData, ABadRecordOrArchiveIsNamed) {
  const auto refusal = [&](const std::string& name) {
    return message_of([&] { ids_of("path: " + name); });
  };
  write("a.jsonl", "{\"text\": \"a\"}\n{\"body\": \"b\"}\n");
  EXPECT_THAT(refusal("a.jsonl"), AllOf(HasSubstr("a.jsonl:2"), HasSubstr("data.text_field")));
  write("a.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b");
  EXPECT_THAT(refusal("a.jsonl"), HasSubstr("a.jsonl:3: this is not valid JSON"));
  write("a.jsonl", '"' + std::string(17 << 20, ' '));
  EXPECT_THAT(refusal("a.jsonl"), HasSubstr("may be 16 MiB long"));
  write_gzip("a.txt", sample_text());
  write("a.txt.gz", read("a.txt.gz").substr(0, 200));
  EXPECT_THAT(refusal("a.txt.gz"), HasSubstr("a.txt.gz: unexpected end of file"));
}

TEST_F(LargeData, TheCacheServesUntilTheFileOrTheTokenizerChanges) {
  const std::string data = "path: a.txt.gz";
  write_gzip("a.txt", sample_text(9));
  EXPECT_EQ(text_of(data), sample_text(9));
  const fs::path tokens = cache_entries().back();
  const fs::file_time_type marked = fs::last_write_time(tokens) - std::chrono::hours(1);
  fs::last_write_time(tokens, marked);
  EXPECT_EQ(text_of(data), sample_text(9));
  EXPECT_TRUE(fs::last_write_time(tokens) == marked);

  const Tokenizer letters = Tokenizer::characters({sample_text(9)});
  EXPECT_EQ(ids_of(data, letters), letters.encode(sample_text(9)));
  write_gzip("a.txt", sample_text(9, 2));
  EXPECT_EQ(text_of(data), sample_text(9, 2));
  EXPECT_FALSE(fs::exists(tokens));
}

TEST_F(LargeData, ADamagedCacheIsMadeAgain) {
  write_gzip("a.txt", sample_text(9));
  for (const size_t kept : {0, 5, 40, 100'000}) {
    EXPECT_EQ(text_of("path: a.txt.gz"), sample_text(9));
    for (const fs::path& entry : cache_entries()) {
      write_file(entry, "?" + read_file(entry).substr(1, kept));
    }
  }
  EXPECT_EQ(text_of("path: a.txt.gz"), sample_text(9));
}

TEST(TokenCache, ACountThatIsNoIntegerIsRefused) {
  EXPECT_THAT(
      message_of([] { Source::CorpusStats::from_json(R"([9e90, 1, 1, "a", 0, 0, 0, 0])"); }),
      ::testing::HasSubstr("damaged"));
}

TEST_F(LargeData, TokenFilesAreReadAsTheyAre) {
  const auto write_ids = [&](const std::string& name, const std::vector<uint16_t>& ids) {
    write(name, std::string(bytes_of(std::span(ids))));
  };
  write_ids("a.bin", {1, 2, 50'000});
  write_ids("b.bin", {7});
  const Config config = config_for("path: a.bin, validation_path: b.bin");
  const Tokenizer numbers = make_tokenizer(config, read_corpus(config));
  EXPECT_EQ(numbers.size(), 50'001);
  EXPECT_THAT(ids_of("path: [a.bin, b.bin]", numbers), ElementsAre(1, 2, 50'000, 7));
  EXPECT_THAT(message_of([&] { ids_of("path: a.bin"); }), HasSubstr("has the id 50000"));
  write("a.bin", "odd");
  EXPECT_THAT(message_of([&] { ids_of("path: a.bin"); }), HasSubstr("odd number of bytes"));
}

}  // namespace
}  // namespace tapeformer
