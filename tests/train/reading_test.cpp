// Data is read as what it is, and a run says what it read.

#include <fmt/format.h>
#include <sys/file.h>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/data/records.h"
#include "train/data/row_source.h"
#include "train/formats/checkpoint.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

using namespace std::string_literals;

class Reading : public FolderTest {
 protected:
  // `data` starts with the value of data.path.
  Config settings(const std::string& data) const {
    Request config = load_config(write(".c.yaml", "data: {path: " + data + "}"));
    config.data.holds_out_end = holds_out_end;
    config.data.deduplicate = !holds_out_end;
    return config;
  }
  Split open(const std::string& data) const {
    const Config config = settings(data);
    return open_data(config.data.path, config);
  }
  static Tokens tokens_of(const Split& split, const Tokenizer& tokenizer = Tokenizer::bytes()) {
    return dynamic_cast<const RunningText&>(*split.source)
        .tokens(split, tokenizer, tokenizer.size() == 256 ? tokenizer.encode("¶") : Ids());
  }
  Ids ids(const std::string& data) const {
    static const Tokenizer numbers = Tokenizer::numbers(70'001);
    const Tokens tokens = tokens_of(open(data), numbers);
    return tokens.read(0, tokens.size());
  }
  // The documents, with ¶ between them.
  std::string text(const std::string& data) const {
    const Tokens tokens = tokens_of(open(data));
    return Tokenizer::bytes().decode(tokens.read(0, tokens.size()));
  }
  std::string text(const std::string& name, const std::string& bytes) const {
    write(name, bytes);
    return text(name);
  }
  std::string refusal(const std::string& data) const {
    return message_of([&] { text(data); });
  }
  std::string refusal(const std::string& name, const std::string& bytes) const {
    write(name, bytes);
    return refusal(name);
  }
  std::string account(const std::string& data) const {
    Notes notes;
    read_corpus(settings(data));
    return notes.text;
  }
  uint32_t fingerprint(const std::string& data) const {
    return read_corpus(settings(data)).fingerprint();
  }
  std::string gzipped(const std::string& bytes) const {
    write("plain", bytes);
    return shell("gzip <plain").out;
  }
  // A zstd frame of one uncompressed block, of under 256 bytes.
  static std::string in_zstd(const std::string& bytes) {
    return "\x28\xB5\x2F\xFD\x20"s + static_cast<char>(bytes.size()) +
           bytes_of_number(static_cast<uint32_t>(bytes.size() << 3 | 1)).substr(0, 3) + bytes;
  }
  template <typename T>
  static std::string packed(const Ids& ids) {
    const std::vector<T> values(ids.begin(), ids.end());
    return std::string(bytes_of(std::span(values)));
  }
  static Ids some_ids(int32_t bound) {
    Ids ids;
    for (int32_t i = 0; i < 200; ++i) ids.push_back((bound - 1 + i * 7919) % bound);
    return ids;
  }
  static std::string llmc_header(int32_t magic, int32_t version, int32_t count) {
    return packed<int32_t>({magic, version, count}) + std::string(1012, '\0');
  }

  bool holds_out_end = false;
};

TEST_F(Reading, EveryFormOfRowsGivesTheSameDocuments) {
  const std::string lines = R"({"id": 1, "text": " a, \"b\"\n]}c\\"})"
                            "\n"
                            R"({"text": "мир; 5"})";
  const std::string csv = "id,text\n1,\" a, \"\"b\"\"\n]}c\\\"\n2,мир; 5\n";
  const std::vector<std::pair<std::string, std::string>> files = {
      {"a.jsonl", lines},
      {"a.ndjson", lines},
      {"a.JSON", lines},
      {"a.jsonlines", lines},
      {"c4-train.00000.json.gz", gzipped(lines)},
      {"a.jsonl.zst", in_zstd(lines.substr(0, 9)) + in_zstd(lines.substr(9))},
      {"array.json", R"([{"text": " a, \"b\"\n]}c\\", "n": [{}]},)"
                     "\n {\n \"text\": \"мир; 5\"\n }\n]\n"},
      {"strings.json", R"([" a, \"b\"\n]}c\\", null, "мир; 5"])"},
      {"a.csv", csv},
      {"a.csv.gz", gzipped(csv)},
      {"a.tsv", "text\tid\n\" a, \"\"b\"\"\n]}c\\\"\t1\nмир; 5\t2"},
      {"excel.csv",
       "\xEF\xBB\xBFsep=;\r\nMy texts;;\r\n;;\r\nID;Text ;\r\n1;\" a, \"\"b\"\"\r\n]}c\\\";\r\n"
       ";;\r\n\r\nID;Text ;\r\n2;\"мир; 5\";\r\n"},
      {"mac.csv", "id,text\r1,\" a, \"\"b\"\"\n]}c\\\"\r2,мир; 5\r"},
      {"padded.csv", "\"id\", \"text\"\n1, \" a, \"\"b\"\"\n]}c\\\"\n2, мир; 5\n"}};
  for (const auto& [name, bytes] : files) {
    EXPECT_EQ(text(name, bytes), " a, \"b\"\n]}c\\¶мир; 5") << name;
    EXPECT_EQ(fingerprint(name), fingerprint("a.jsonl")) << name;
  }
  EXPECT_EQ(text("a.csv, text_field: id"), "1¶2");
  EXPECT_EQ(text("a.csv.gz, format: text"), csv);
  EXPECT_EQ(text("a.csv.gz"), text("a.csv"));  // and not what the cache has from the line above
  write("export", csv);
  EXPECT_EQ(text("export, format: csv"), text("a.csv"));
  write("misnamed.csv", lines);
  EXPECT_EQ(text("misnamed.csv, text_field: text"), text("a.csv"));
}

TEST_F(Reading, QuotesAndCommasThatAreTextStay) {
  EXPECT_EQ(text("a.csv", "text,id\n a 5\" disk ,1\n"), " a 5\" disk ");
  EXPECT_EQ(text("a.csv", "text\nwell, yes\n\"no; \"\"x\"\"\"\n"), "well, yes¶no; \"x\"");
  EXPECT_EQ(text("a.tsv", "id\ttext\n1\t\"Go,\" she said\n2\t\"No\n"), "\"Go,\" she said¶\"No");
  write("a.tsv", "id\ttext\n1\t\"Go\"\n");
  EXPECT_EQ(text("a.tsv, format: tsv_unquoted"), "\"Go\"");
}

TEST_F(Reading, PythonsNanAndInfinityAreNullOutsideText) {
  EXPECT_EQ(text("a.jsonl", R"({"n": [NaN, -Infinity], "text": "a \"NaN\\", "m": Infinity}
                               {"text": NaN}
                               {"text": "Infinity"})"),
            "a \"NaN\\¶Infinity");
  EXPECT_THAT(account("a.jsonl"), HasSubstr("left out 1 row with no text"));
}

TEST_F(Reading, ASweepOfItsOwnFolderDoesNotReadItsOutput) {
  write_tiny_config();
  write("book/text.txt", read("text.txt"));
  write("s.yaml", "base: tiny.yaml\nset: {train.steps: 2}\ngrid: {model.heads: [1, 2]}");
  const Outcome outcome = shell(
      "cd book && tapeformer sweep ../s.yaml data.path=. --out runs/s && "
      "tapeformer sweep ../s.yaml data.path=. --out runs/again");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  std::vector<int64_t> seen;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(at("book/runs"))) {
    if (file.path().filename() == "last.ckpt")
      seen.push_back(CheckpointReader(file).header().state.data_fingerprint);
  }
  EXPECT_THAT(seen, AllOf(::testing::SizeIs(4), ::testing::Each(fingerprint("text.txt"))));
}

TEST_F(Reading, RowsAreWholeAcrossBlocksAndAnArrayMayBeLongerThanARow) {
  std::string array = "[", csv = "n,text\n", expected;
  for (int i = 0; i < 300; ++i) {
    const std::string filler(60'001, 'x');
    array += fmt::format("{}{{\"n\": \"{}\", \"text\": \"\\\"{}\"}}", i > 0 ? "," : "", filler, i);
    if (i < 20) csv += fmt::format("\"{}\n\",\"\"\"{}\"\n", filler, i);
    expected += fmt::format("{}\"{}", i > 0 ? "¶" : "", i);
  }
  EXPECT_EQ(text("a.json", array + "]"), expected);
  EXPECT_EQ(text("a.csv", csv), expected.substr(0, expected.find("¶\"20")));
}

TEST_F(Reading, ABadRowIsNamedWithItsLineAndRemedy) {
  EXPECT_THAT(refusal("a.csv", "id;body\n1;a\n"),
              AllOf(HasSubstr("no column \"text\". Its columns are \"id\", \"body\""),
                    HasSubstr("data.text_field")));
  EXPECT_THAT(refusal("a.csv", "Text,TEXT\na,b\n"), HasSubstr("2 columns named \"text\""));
  EXPECT_THAT(refusal("a.csv", "id,text\n1,\"a\nb\"\n\n2,a,b\n"),
              HasSubstr("a.csv:5: this row has 3 cells, and the header has 2"));
  EXPECT_THAT(refusal("a.csv", "id,text\n1,\"a\n2,b\n"), HasSubstr("a.csv:2: a quoted cell"));
  EXPECT_THAT(refusal("a.csv", "id,text\n1,\"a\n2,\"b\"\n"), HasSubstr("a.csv:2: a quoted cell"));
  EXPECT_THAT(refusal("a.json", "[\n{\"body\": 1, \"id\": 2}]"),
              HasSubstr("a.json:2: there is no text under \"text\". The row has \"body\", \"id\""));
  EXPECT_THAT(refusal("a.json", "{\"text\": [1]}"), HasSubstr("\"text\" holds a JSON array"));
  EXPECT_THAT(refusal("a.json", "[{\"text\": \"a\"},"), HasSubstr("no closing ]"));
  EXPECT_THAT(refusal("a.json", "[\"a\" \"b\"]"), HasSubstr("a comma or ] must follow"));
  EXPECT_THAT(refusal("a.json", "{\"text\": null}"), HasSubstr("left out 1 row with no text"));
}

TEST_F(Reading, PairsComeFromAnyRows) {
  write("a.csv", "Target;Source\neins;one\n;two\n");
  write("b.json", R"([{"source": "", "target": "x"}, {"source": "y", "target": null}])");
  Config config = settings("[a.csv, b.json]");
  config.objective.kind = "pairs";
  Notes notes;
  const Split split = open_data(config.data.path, config);
  const std::span<const Row> rows = RowSource::of(split);
  ASSERT_EQ(split.end, 2);
  EXPECT_EQ(rows[0].text("source") + ">" + rows[0].text("target"), "one>eins");
  EXPECT_EQ(rows[1].text("source") + ">" + rows[1].text("target"), ">x");
  EXPECT_THAT(notes.text, HasSubstr("2 rows, 8 characters; left out 2 rows with no target"));
}

TEST_F(Reading, OtherFormatsAreRefusedByNameUnlessAFrontEndReadsThem) {
  write("book.txt", sample_text());
  ASSERT_EQ(shell("tar czf book.tar.gz book.txt").status, 0);
  EXPECT_THAT(refusal("book.tar.gz"), AllOf(HasSubstr("the tar format"), HasSubstr("Unpack")));
  EXPECT_THAT(refusal("a.pdf", "%PDF-1.3\nplain"), HasSubstr("pdftotext"));
  EXPECT_THAT(refusal("a.zip", "PK\3\4..."), HasSubstr("the zip format"));
  EXPECT_THAT(refusal("a.jsonl.xz", "\xFD\x37zXZ\0."s), HasSubstr("the xz format"));
  EXPECT_THAT(refusal("a.bz2", "BZh91AY&SY."), HasSubstr("the bzip2 format"));
  EXPECT_THAT(refusal("a.bin", "\x93NUMPY.."), HasSubstr("the NumPy format"));
  EXPECT_THAT(refusal("a.bin.gz", gzipped("ab")), HasSubstr("Unpack it first"));
  write("folder/cover", "\x89PNG\r\n\x1A\n");
  EXPECT_THAT(refusal("folder/cover"), HasSubstr("cover is in the PNG picture format"));
  EXPECT_THAT(message_of([&] { read_text(at("folder/cover")); }), HasSubstr("PNG picture"));
  EXPECT_THAT(refusal("a.parquet", "PAR1\x15."), HasSubstr("dist/*.whl pyarrow"));

  struct OneRow : RowReader {
    std::optional<OrderedJson> next() override { return std::exchange(row, std::nullopt); }
    int64_t line() const override { return 1; }
    std::optional<OrderedJson> row = OrderedJson::parse(R"({"text": "hi"})");
  };
  row_formats()["Parquet"] = [](auto&&...) { return std::make_unique<OneRow>(); };
  EXPECT_EQ(text("a.parquet"), "hi");
  row_formats()["Parquet"] = open_parquet_rows;
}

TEST_F(Reading, PackedAndEncodedTextIsWholeOrRefused) {
  const std::string first = gzipped("first"), second = gzipped("second");
  EXPECT_EQ(text("a.gz", first + second + std::string(100, '\0')), "firstsecond");
  EXPECT_THAT(refusal("a.gz", first + '\0' + second.substr(1)), HasSubstr("file is damaged"));
  EXPECT_THAT(refusal("a.gz", first + second.substr(0, 1)), HasSubstr("file is damaged"));
  EXPECT_EQ(text("a.txt.zst", in_zstd("a book")), "a book");
  EXPECT_THAT(refusal("a.zst", in_zstd("a book").substr(0, 12)), HasSubstr("unexpected end"));
  EXPECT_THAT(refusal("a.zst", in_zstd("a book") + "junk!"), HasSubstr("zstd file is damaged"));
  EXPECT_EQ(read_text(write("a.txt", "xin chao"), "windows-1258"), "xin chao");
}

TEST_F(Reading, OneLineSaysWhatWasReadAndWhatWasNot) {
  write("d/a.jsonl.gz", gzipped("{\"text\": \"да\"}\n{\"text\": null}\n{\"text\": \"\"}\n"));
  write("d/b.txt", "three");
  write("d/empty.txt", "");
  write("d/.git/x", "x");
  write("d/runs/a/metrics.jsonl", "");
  write("d/runs/new/.tapeformer-sweep", "");
  write("d/runs/new/seed=1/cell.yaml.partial", "x");
  write("d/runs/old/seed=1/cell.yaml", "x");
  write("d/runs/old/report.html", "x");
  fs::create_directory_symlink(at("d"), at("d/link"));
  fs::create_directory(at("d/kept"));
  write("v.txt", "{\"a\": 1}");
  for (const char* survey : {"fresh", "from the cache"}) {
    EXPECT_EQ(account("d, validation_path: v.txt, cache_folder: d/kept"),
              "data: 3 files (1 json in gzip, 2 text: a.jsonl.gz, b.txt, empty.txt), 1 row, 7 "
              "characters; left out 2 rows with no text; 1 file had no text; skipped 1 hidden "
              "(.git), 1 repeated folder(s) (link), 1 run folder(s) (runs/a), 2 sweep folder(s) "
              "(runs/new, runs/old), 1 token cache (kept). Validation: v.txt (text that looks like "
              "JSON, which data.format=json would read), 8 characters\n")
        << survey;
  }
}

TEST_F(Reading, IdsAreTheSameInEveryWidth) {
  for (const int32_t bound : {4, 65, 50'257}) {
    const Ids all = some_ids(bound);
    write("16.bin", packed<uint16_t>(all));
    write("32.bin", packed<uint32_t>(all));
    write("64.bin", packed<int64_t>(all));
    write("llmc.bin", llmc_header(20240520, 1, 200) + packed<uint16_t>(all));
    write("llama.bin", llmc_header(20240801, 7, 200) + packed<uint32_t>(all));
    for (const char* name : {"16.bin", "32.bin", "64.bin", "llmc.bin", "llama.bin"}) {
      EXPECT_EQ(ids(name), all) << name;
      EXPECT_EQ(fingerprint(name), fingerprint("16.bin")) << name;
    }
  }
  EXPECT_EQ(account("32.bin"), "data: 32.bin (32-bit ids), 200 tokens\n");
  EXPECT_EQ(ids("32.bin, format: ids16").size(), 400U);
  write("32.bin", packed<uint32_t>(some_ids(70'001)));
  EXPECT_EQ(ids("32.bin"), some_ids(70'001));
  EXPECT_THAT(refusal("16.bin, format: ids32"), HasSubstr("negative or over 16,777,216"));
  EXPECT_THAT(refusal("a.bin", llmc_header(20240520, 1, 3) + "abcd"),
              HasSubstr("promises 3 ids, but it holds 2"));
}

TEST_F(Reading, ThereMayBeMoreTokenFilesThanDescriptors) {
  write_tiny_config();
  for (int i = 0; i < 300; ++i) write(fmt::format("ids/{}.bin", i), packed<uint16_t>({1, 2, i}));
  const Outcome run = shell("ulimit -n 200; tapeformer train tiny.yaml data.path=ids --out a");
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.err, HasSubstr("900 tokens"));
}

TEST_F(Reading, AFileThatChangesWhileInUseIsNamed) {
  write("a.bin", packed<uint16_t>(some_ids(99)));
  const Tokens in_place = tokens_of(open("a.bin"));
  fs::resize_file(at("a.bin"), 10);
  EXPECT_THAT(message_of([&] { in_place.read(100, 120); }), HasSubstr("a.bin was cut short"));

  write("a.gz", gzipped(sample_text()));
  const Tokens cached = tokens_of(open("a.gz"));
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(at("cache"))) {
    if (entry.is_regular_file()) fs::resize_file(entry, 0);
  }
  EXPECT_THAT(message_of([&] { cached.read(0, 9); }), HasSubstr(".cache was cut short"));

  for (const char* name : {"a.txt", "a.json"}) {
    write(name, "{\"text\": \"some text\"}");
    const Split surveyed = open(name);
    fs::resize_file(at(name), 12);
    EXPECT_THAT(message_of([&] { tokens_of(surveyed); }),
                HasSubstr(name + " changed while it was being read"s));
  }
}

TEST_F(Reading, ABpeThatFallsShortSaysSo) {
  write("a.txt", std::string(1000, 'a'));
  const Config config = settings("a.txt, tokenizer: bpe");
  Notes notes;
  EXPECT_EQ(make_tokenizer(config, read_corpus(config)).size(), 264);
  EXPECT_THAT(notes.text, HasSubstr("the BPE has 264 of the 1,024 tokens"));
}

TEST_F(Reading, LongPassesAndWaitingCanBeStopped) {
  // Asks for a stop once it has been asked `patience` times, or told of a wait.
  struct Impatient : Listener {
    explicit Impatient(int times) : patience(times) {}
    void on_note(const std::string& line) override { waits |= line.starts_with("waiting"); }
    int stop_requests() override { return waits || --patience < 0 ? 1 : 0; }
    int patience;
    bool waits = false;
  };
  const auto stops = [](int patience, const std::function<void()>& work) {
    const Impatient listener(patience);
    return message_of<Stopped>(work) == "stopped";
  };
  std::string rows = "source,target,text\n";
  for (int i = 0; i < 100; ++i) rows += "a,b,\n";
  write("a.csv", rows);
  Config pairs = settings("a.csv");
  pairs.objective.kind = "pairs";
  EXPECT_TRUE(stops(50, [&] { open("a.csv"); }));
  EXPECT_TRUE(stops(50, [&] { read_corpus(pairs); }));
  write("a.bin", std::string(2 << 20, 'a'));
  EXPECT_TRUE(stops(3, [&] { open("a.bin"); }));
  EXPECT_TRUE(stops(30, [&] { train_bpe({sample_text()}, 400); }));

  write("a.gz", gzipped("text"));
  const Split split = open("a.gz");
  const fs::path lock = fs::directory_iterator(at("cache/tapeformer"))->path() / "lock";
  const FileHandle held(std::fopen(lock.c_str(), "a"), std::fclose);
  ASSERT_EQ(flock(fileno(held.get()), LOCK_EX), 0);
  EXPECT_TRUE(stops(1000, [&] { tokens_of(split); }));
}

// The fingerprints are those in checkpoints that release 0.1.0 wrote for these files.
TEST_F(Reading, TheDataOfAnEarlyRunKeepsItsFingerprint) {
  const std::string row = "{\"text\": \"one two three four\"}\n";
  for (const char* name : {"a.txt", "a.csv", "a.jsonl"}) write(name, row + row);
  write("16.bin", packed<uint16_t>(some_ids(65)));
  write("32.bin", packed<uint32_t>(some_ids(65)));
  holds_out_end = true;
  EXPECT_EQ(fingerprint("a.txt"), 2735884406U);
  EXPECT_EQ(fingerprint("16.bin"), 1038094808U);
  EXPECT_EQ(fingerprint("a.jsonl"), 4170757160U);
  // That release read a table as raw text, and all ids as 16 bits wide.
  EXPECT_EQ(fingerprint("a.csv, format: text"), 2735884406U);
  EXPECT_EQ(fingerprint("32.bin, format: ids16"), 2513968547U);
  EXPECT_NE(fingerprint("32.bin"), 2513968547U);
}

TEST_F(Reading, ARunOnOddOrVeryManyPathsOpensAndResumes) {
  const std::string odd = write("caf\xE9 #2.txt", sample_text());
  std::string list = "'" + odd + "'";
  write(std::string(100, 'a'), "a");
  for (int i = 0; i < 12'000; ++i) list += ", " + std::string(100, 'a');
  write_tiny_config();
  write("many.yaml", "extends: tiny.yaml\ndata: {path: [" + list + "]}");
  const Outcome run = shell(
      "tapeformer train many.yaml --out a --stop-after 2 && "
      "tapeformer train a/config.yaml --out a --resume && tapeformer eval a");
  ASSERT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.err, HasSubstr("resuming at step 2"));
  const Paths paths = CheckpointReader(at("a/last.ckpt")).header().config.data.path;
  ASSERT_EQ(paths.size(), 12'001U);
  EXPECT_EQ(paths[0], odd);
  EXPECT_TRUE(valid_utf8(read("a/config.yaml")) == read("a/config.yaml"));
}

}  // namespace
}  // namespace tapeformer
