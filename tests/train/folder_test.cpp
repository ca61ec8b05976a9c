// What a folder stands for, and which running text is held out.

#include <fmt/format.h>

#include <set>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/data/listing.h"
#include "train/io/text.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

using namespace std::string_literals;
using ::testing::Each;
using ::testing::SizeIs;

class Folders : public FolderTest {
 protected:
  // `data` starts with the value of data.path.
  Config settings(const std::string& data) const {
    return load_config(write(".c.yaml", "data: {path: " + data + "}"));
  }
  Strings listed(const std::string& data, DataKind kind = DataKind::kRunningText) const {
    const DataConfig config = settings(data).data;
    Strings names;
    for (const fs::path& file : FileListing(config.path, config, kind).files)
      names.push_back(file.lexically_relative(at("d")));
    return names;
  }
  // Each has a text of its own.
  void write_texts(const Strings& names) const {
    for (const std::string& name : names) write("d/" + name, "the text of " + name);
  }

  struct Sides {
    Strings training, validation;  // their documents
    std::string account;
  };
  Sides sides(const std::string& data) const {
    Notes notes;
    const Corpus corpus = read_corpus(settings(data));
    const auto documents = [](const Split& split) {
      const Tokens tokens =
          dynamic_cast<const RunningText&>(*split.source).tokens(split, Tokenizer::bytes(), {'\n'});
      return split_lines(Tokenizer::bytes().decode(tokens.read(0, tokens.size())));
    };
    return {documents(corpus.training), documents(corpus.validation), notes.text};
  }
  static std::string rows_of(const Strings& texts) {
    std::string rows;
    for (const std::string& text : texts) rows += Json{{"text", text}}.dump() + "\n";
    return rows;
  }
  static Strings numbered(const std::string& start, int count) {
    Strings texts;
    texts.reserve(count);
    for (int i = 0; i < count; ++i) texts.push_back(fmt::format("{}{:03}", start, i));
    return texts;
  }
  static int64_t starting_with(char letter, const Strings& texts) {
    return std::ranges::count_if(texts, [&](const std::string& text) { return text[0] == letter; });
  }
};

TEST_F(Folders, PatternsChooseFilesAtAnyDepth) {
  write_texts({"a.md", "b.txt", "drafts/c.md", "x/drafts/d.md", "x/e.md"});
  const std::vector<std::pair<std::string, Strings>> cases = {
      {"include: '*.md'", {"a.md", "drafts/c.md", "x/drafts/d.md", "x/e.md"}},
      {"include: ['**/*.txt', e.md]", {"b.txt", "x/e.md"}},
      {"include: x", {"x/drafts/d.md", "x/e.md"}},
      {"exclude: drafts/", {"a.md", "b.txt", "x/e.md"}},
      {"include: '*.md', exclude: ['x/d*', ./a.md]", {"drafts/c.md", "x/e.md"}}};
  for (const auto& [patterns, names] : cases)
    EXPECT_EQ(listed("d, " + patterns), names) << patterns;
  EXPECT_THAT(listed("d/b.txt, include: '*.md'"), ElementsAre("b.txt"));
  EXPECT_THAT(message_of([&] { listed("d, include: '*.rst'"); }),
              HasSubstr("5 outside data.include"));
  EXPECT_THAT(message_of([&] { sides("'d/*.md'"); }), HasSubstr("data.include"));
}

TEST_F(Folders, FilesThatAreNotDataAreSkippedUnlessTheyAreMost) {
  const Strings notes = {"1.md", "2.md", "3.md", "4.md", "5.md", "6.md", "README.md"};
  write_texts(notes);
  write("d/a.pdf", "%PDF-1.7\n");
  write("d/a.pyc", "\xA7\r\r\n\0\0\0\0\xE3"s);
  write("d/blob.bin", "abcd");
  write("d/package.json", "{\n \"name\": \"site\"\n}");
  write("d/prices.csv", "item,price\ntea,3\n");
  EXPECT_EQ(listed("d"), notes);
  EXPECT_THAT(sides("d").account, HasSubstr("skipped 5 not data (a.pdf, a.pyc, blob.bin"));

  // Text in another encoding is data, and is not passed over.
  write("d/old.txt", "caf\xE9 au lait");
  EXPECT_THAT(message_of([&] { sides("d"); }), HasSubstr("old.txt: the byte 0xE9"));

  for (int i = 0; i < 12; ++i) write(fmt::format("d/{}.pdf", i), "%PDF-1.7\n");
  EXPECT_THAT(message_of([&] { listed("d"); }),
              AllOf(HasSubstr("0.pdf is in the PDF format"), HasSubstr("data.include")));
  EXPECT_EQ(listed("d, include: '*.md'"), notes);
}

TEST_F(Folders, ADataSetsPaperworkIsNotAmongItsRows) {
  write("d/train.jsonl", rows_of(numbered("row ", 20)));
  write_texts({"README.md", "LICENSE", "dataset_info.json"});
  EXPECT_THAT(listed("d"), ElementsAre("train.jsonl"));
  EXPECT_THAT(listed("d, text_field: text"), ElementsAre("train.jsonl"));
  write_texts({"prepare.py"});
  EXPECT_THAT(listed("d", DataKind::kRows), ElementsAre("train.jsonl"));
}

TEST_F(Folders, LinksAreFollowedAndNoFileIsReadTwice) {
  write_texts({"a.txt", "sub/b.txt"});
  write("elsewhere/c.txt", "more");
  write("outside.txt", "not in the folder");
  write("d/copy.txt", read("d/a.txt"));
  fs::create_hard_link(at("d/a.txt"), at("d/hard.txt"));
  fs::create_symlink("a.txt", at("d/soft.txt"));
  fs::create_directory_symlink("../elsewhere", at("d/link"));
  fs::create_directory_symlink("../elsewhere", at("d/link2"));
  fs::create_directory_symlink("..", at("d/sub/loop"));
  fs::create_directory_symlink("..", at("d/up"));
  EXPECT_THAT(listed("[d, d/sub/b.txt, elsewhere]"),
              ElementsAre("a.txt", "link/c.txt", "sub/b.txt"));

  write("d/x", std::string(5000, 'a') + "x");
  write("d/y", std::string(5000, 'a') + "y");
  EXPECT_THAT(listed("[d/x, d/y]"), SizeIs(2));
  EXPECT_THAT(listed("[d/x, d/x]", DataKind::kAlignedFiles), SizeIs(2));
  EXPECT_THAT(listed("[d/a.txt, d/copy.txt, d/soft.txt]", DataKind::kClips), SizeIs(2));
}

TEST_F(Folders, NoFileIsOnBothSides) {
  write("d/train.txt", "0123456789");
  write("d/val.txt", "held out");
  write("copy.txt", "held out");
  fs::create_symlink("d/val.txt", at("link.txt"));
  for (const char* data : {"d, validation_path: d/val.txt", "d, validation_path: copy.txt",
                           "d, validation_path: link.txt", "d/train.txt, validation_path: d"}) {
    EXPECT_THAT(sides(data).training, ElementsAre("0123456789")) << data;
    EXPECT_THAT(sides(data).validation, ElementsAre("held out")) << data;
  }
  write("all.txt", std::string(90, 'a') + "0123456789");
  const Sides same = sides("all.txt, validation_path: all.txt");
  EXPECT_THAT(same.training, ElementsAre(std::string(90, 'a')));
  EXPECT_THAT(same.validation, ElementsAre("0123456789"));
  EXPECT_THAT(sides("copy.txt, validation_path: copy.txt").account, HasSubstr("memorised"));
}

TEST_F(Folders, ValidationFilesLoseTheDocumentsThatTrainingHas) {
  write("train.jsonl", rows_of({"one", "two", "three"}));
  write("val.csv", "text\nfour\ntwo\nfive\n");
  const Sides found = sides("train.jsonl, validation_path: val.csv");
  EXPECT_THAT(found.training, SizeIs(3));
  EXPECT_THAT(found.validation, ElementsAre("four", "five"));
  EXPECT_THAT(found.account, HasSubstr("left out 1 document that training has too"));
}

TEST_F(Folders, EachLongFileGivesItsEnd) {
  write("d/a.txt", "aaaaaaaaaaaaaaaaaaAA");
  write("d/b.txt", "bbbbbbbbbB");
  for (const char* data : {"d", "[d/a.txt, d/b.txt]"}) {
    EXPECT_THAT(sides(data).training, ElementsAre("aaaaaaaaaaaaaaaaaa", "bbbbbbbbb")) << data;
    EXPECT_THAT(sides(data).validation, ElementsAre("AA", "B")) << data;
  }
  write("a.txt", "one two three four");
  write("b.txt", "five six seven");
  EXPECT_THAT(sides("[a.txt, b.txt], tokenizer: word, validation_fraction: 0.5").validation,
              ElementsAre(" four", " seven"));

  const auto write_ids = [&](const std::string& name, const std::string& text) {
    const std::vector<uint16_t> ids(text.begin(), text.end());
    write(name, std::string(bytes_of(std::span(ids))));
  };
  write_ids("a.bin", read("d/a.txt"));
  write_ids("b.bin", read("d/b.txt"));
  EXPECT_THAT(sides("[a.bin, b.bin]").training, ElementsAre("aaaaaaaaaaaaaaaaaabbbbbbbbb"));
  EXPECT_THAT(sides("[a.bin, b.bin]").validation, ElementsAre("AAB"));
}

TEST_F(Folders, ShortDocumentsAreHeldOutWholeFromAllOverEachSource) {
  write("sorted.jsonl", rows_of(numbered("a", 300)) + rows_of(numbered("b", 100)));
  write("rare.jsonl", rows_of({"cccccccccc"}));
  for (const std::string& text : numbered("d", 50)) write("d/" + text, text);
  const Sides found = sides("[sorted.jsonl, rare.jsonl, d]");
  EXPECT_EQ(starting_with('a', found.validation), 30);
  EXPECT_EQ(starting_with('b', found.validation), 10);
  EXPECT_EQ(starting_with('c', found.validation), 1);
  EXPECT_EQ(starting_with('d', found.validation), 5);
  EXPECT_THAT(found.training, SizeIs(270 + 90 + 1 + 45));

  std::string alternating;
  for (const std::string& text : numbered("", 200))
    alternating += rows_of({"a" + text, "b" + text});
  write("alternating.jsonl", alternating);
  const Strings held_out = sides("alternating.jsonl").validation;
  EXPECT_THAT(held_out, AllOf(SizeIs(40), Each(SizeIs(4))));
  EXPECT_NEAR(starting_with('a', held_out), 20, 10);
}

TEST_F(Folders, CopiesOfADocumentStayOnOneSideAlsoFromTheCache) {
  const std::string rows = rows_of(numbered("a", 100));
  write("a.jsonl", rows + rows + rows);
  write("b.jsonl", rows);
  ASSERT_EQ(shell("gzip b.jsonl").status, 0);
  for (const char* time : {"fresh", "from the cache"}) {
    const Sides found = sides("[a.jsonl, b.jsonl.gz], deduplicate: false");
    EXPECT_THAT(found.validation, SizeIs(40)) << time;
    const std::set<std::string> trained_on(found.training.begin(), found.training.end());
    EXPECT_THAT(trained_on, SizeIs(90)) << time;
    for (const std::string& text : found.validation)
      EXPECT_FALSE(trained_on.contains(text)) << time;
  }
  EXPECT_THAT(sides("[a.jsonl, b.jsonl.gz], validation_fraction: 0.2").validation, SizeIs(20));
}

TEST_F(Folders, SeveralTextFieldsAreJoinedByLineBreaks) {
  write("v.jsonl", R"({"title": "t", "body": "b"})");
  write("a.csv", "Body,id,Title\nb1,1,t1\nb2,2,\n");
  write("a.jsonl", R"({"body": "b1", "title": "t1"} {"body": "b2"})");
  for (const std::string name : {"a.csv", "a.jsonl"}) {
    EXPECT_THAT(sides(name + ", validation_path: v.jsonl, text_field: [title, body]").training,
                ElementsAre("t1", "b1", "b2"));
    EXPECT_THAT(message_of([&] { sides(name + ", text_field: [titel, body]"); }),
                HasSubstr("\"titel\""));
  }
  EXPECT_THAT(sides("a.csv, text_field: body").account, HasSubstr(R"((unused: "Title", "id"))"));
}

TEST_F(Folders, AStoredRunThatHeldOutTheEndKeepsItUnlessThatPartsCopies) {
  const auto fingerprints = [&](const Strings& texts) {
    write("a.jsonl", rows_of(texts));
    Config config = settings("a.jsonl, deduplicate: false");
    const Notes notes;
    const uint32_t drawn = read_corpus(config).fingerprint();
    config.data.holds_out_end = true;
    return std::pair(drawn, read_corpus(config));
  };
  Strings texts = numbered("a", 50);
  const auto [drawn, stored] = fingerprints(texts);
  EXPECT_NE(stored.fingerprint(), drawn);
  const Tokens end = dynamic_cast<const RunningText&>(*stored.validation.source)
                         .tokens(stored.validation, Tokenizer::bytes(), {' '});
  EXPECT_EQ(Tokenizer::bytes().decode(end.read(0, end.size())), "a045 a046 a047 a048 a049");
  texts.back() = texts.front();
  const auto [drawn_again, leaking] = fingerprints(texts);
  EXPECT_EQ(leaking.fingerprint(), drawn_again);
}

}  // namespace
}  // namespace tapeformer
