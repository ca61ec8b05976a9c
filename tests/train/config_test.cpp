#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

class ConfigFile : public FolderTest {
 protected:
  Request load(const std::string& yaml, const Strings& overrides = {}) const {
    return load_config(write("c.yaml", yaml), overrides);
  }
  std::string refusal(const std::string& yaml, const Strings& overrides = {}) const {
    return message_of([&] { task_kind(load(yaml, overrides)); });
  }
};

TEST_F(ConfigFile, ReadsNumbersAsPeopleTypeThemAndWritesThemForAnyParser) {
  const Config config = load("optimizer: {lr: 1e-3}\ntrain:\n  steps: 1e4\n  eval_every: 1_000\n");
  EXPECT_EQ(config.train.steps, 10'000);
  EXPECT_EQ(config.train.eval_every, 1000);
  EXPECT_THAT(to_yaml(config), AllOf(HasSubstr(" lr: 1.0e-3\n"), HasSubstr(" clip_norm: 1.0\n")));
}

TEST_F(ConfigFile, TheDumpLoadsBackTheSame) {
  const Config config = load(
      "model: {window: [4, 0], rope_base: 1e9, ffn_width: 7, final_norm: no, norm_eps: 1.2345e-7}\n"
      "data: {path: ['мой \"файл\": #1.txt', \"a\\\\b\\n\"], tokenizer: t/tokenizer.json}\n");
  const Config again = load(to_yaml(config));
  EXPECT_THAT(differences(config, again), ::testing::IsEmpty());
  EXPECT_THAT(again.data.path, ElementsAre(at("мой \"файл\": #1.txt"), at("a\\b\n")));
  EXPECT_EQ(again.model.norm_eps, 1.2345e-7);
}

TEST_F(ConfigFile, ExtendsThenTheFileThenOverridesAndPathsStartWhereTheyAreWritten) {
  write("base/b.yaml", "model: {layers: 7, heads: 2, width: 8}\ndata: {path: text.txt}\n");
  const Config config = load("model: {heads: 4, width: 16}\nextends: base/b.yaml\n",
                             {"model.width=32", "data.validation_path=v.txt"});
  EXPECT_THAT((std::array{config.model.layers, config.model.heads, config.model.width}),
              ElementsAre(7, 4, 32));
  EXPECT_THAT(config.data.path, ElementsAre(at("base/text.txt")));
  EXPECT_THAT(config.data.validation_path, ElementsAre(fs::current_path() / "v.txt"));
}

TEST_F(ConfigFile, AByteOrderMarkAndWindowsLineEndsChangeNothing) {
  EXPECT_THAT(
      differences(load("seed: 2\nmodel:\n  norm: rmsnorm\n"),
                  load("\xEF\xBB\xBFseed: 2\r\n\r\nmodel:\r\n  norm: rmsnorm\r\ndata:\r\n")),
      ::testing::IsEmpty());
}

TEST_F(ConfigFile, ALoneCarriageReturnEndsALine) {
  EXPECT_EQ(load("# old Mac\rseed: 2\rmodel:\r  layers: 7\r").model.layers, 7);
  EXPECT_THAT(refusal("seed: 2\r\rsede: 3"), HasSubstr("c.yaml:3: unknown key"));
}

TEST_F(ConfigFile, AMergeKeyGivesWayToOwnKeysAndToEarlierMappings) {
  const Config config = load(
      "small: &small {layers: 3, width: 8}\nwide: &wide {<<: {heads: 2}, width: 64, layers: 9}\n"
      "model:\n  layers: 5\n  <<: [*small, *wide]\n");
  EXPECT_THAT((std::array{config.model.layers, config.model.heads, config.model.width}),
              ElementsAre(5, 2, 8));
  EXPECT_THAT(refusal("unused: &a {layers: 3}"), HasSubstr("unknown key 'unused.layers'"));
}

TEST_F(ConfigFile, APathOrPatternOnTheCommandLineIsAsTyped) {
  const fs::path here = fs::current_path();
  const auto paths = [&](const std::string& typed) {
    return load("", {"data.path=" + typed}).data.path;
  };
  for (const char* name :
       {"book #2.txt", "[draft] book.txt", "a: b.txt", "{a}.txt", "*.txt", "&a", "!a", "- a",
        "'tis.txt", "\"a\" b.txt", "a, b.txt", "%a", "@a", "caf\xE9"}) {
    EXPECT_THAT(paths(name), ElementsAre(here / name));
  }
  EXPECT_THAT(paths("[a, 'b, c']"), ElementsAre(here / "a", here / "b, c"));
  EXPECT_THAT(paths("[book #2.txt, [draft] b.txt]"),
              ElementsAre(here / "book #2.txt", here / "[draft] b.txt"));
  EXPECT_THAT(paths("'a #1'"), ElementsAre(here / "a #1"));
  EXPECT_THAT(paths("null"), ElementsAre());
  EXPECT_EQ(load("", {"data.tokenizer=v #2/t.json"}).data.tokenizer, here / "v #2/t.json");
  EXPECT_THAT(load("", {"train.freeze=*.bias"}).train.freeze, ElementsAre("*.bias"));
  EXPECT_THAT(load("", {"train.freeze=[*.bias, *.[0-3].*]"}).train.freeze,
              ElementsAre("*.bias", "*.[0-3].*"));
}

TEST_F(ConfigFile, AMistakeIsNamedWithItsFileLineKeyAndCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"train:\n  steps: 1.5", "c.yaml:2: train.steps: expected a whole number"},
      {"optimizer:\n  lr: 1e-3x",
       "c.yaml:2: optimizer.lr: expected a number from 0, but found '1e-3x'"},
      {"optimizer:\n  lr: 0,001", "found '0,001'. Write it without commas"},
      {",a\n", "c.yaml:1: this is not valid YAML: a stray comma"},  // yaml-cpp would never return
      {"seed: 1\n---\n,", "a stray comma"},
      {"optimizer:\n  lr: .nan", "c.yaml:2: optimizer.lr: expected a number"},
      {"optimizer:\n  lr: nan", "c.yaml:2: optimizer.lr: expected a number"},
      {"optimizer:\n  lr:", "optimizer.lr: expected a number from 0, but found no value"},
      {"optimizer:\n  betas: 0.9", "optimizer.betas: expected a list of 2"},
      {"model:\n  dropout: 1", "model.dropout: expected a number from 0 to under 1"},
      {"model:\n  layres: 2", "c.yaml:2: unknown key 'model.layres'. Did you mean 'model.layers'?"},
      {"train:\n  lr: 2", "Did you mean 'optimizer.lr'?"},
      {"model:\n  norm: rms_norm", "Did you mean 'rmsnorm'?"},
      {"model:\n  width: 8\n  width: 8", "c.yaml:3: model.width is set twice, first at"},
      {"model: {width: 8}\nmodel: {heads: 2}", "c.yaml:2: model is set twice"},
      {"model: 3", "c.yaml:1: model is a section"},
      {"seed: 1\nmodel: [", "this is not valid YAML"},
      {"model:\n\tlayers: 1\n\twidth: 8", "Line 2 is indented with a tab"},
      {"seed:\u00A01\nmodel:\n  width: 8", "Line 1 has a no-break space"},
      {"```yaml\nseed: 1\n```", "Line 1 is a Markdown code fence"},
      {"seed: 1\n---\nseed: 2", "one YAML document"},
      {"extends: c.yaml", "closes a cycle"},
      {"extends: gone.yaml", "c.yaml:1: extends: there is no file"},
      {"a: &a {b: *a}", "may nest 6 levels"},
      {"a: &a {<<: *a}", "may nest 6 levels"},
      {"model: {<<: 3}", "c.yaml:1: the merge key << takes a mapping"},
      {"a: &a " + std::string(1 << 20, 'a') + "\nb: [*a, *a, *a]", "aliases repeat too much"},
      {"seed: " + std::string(64 << 20, '1'), "over 64 MiB"},
      {"\nmodel:\n  heads: 3", "c.yaml:3: model.heads (3) does not divide model.width (128)"},
      {"model: {positions: rope, head_size: 7}",
       "rope rotates pairs of columns, but the head size is 7"},
      {"model: {kv_heads: 3}", "model.kv_heads (3) must divide"},
      {"\nobjective: {kind: pair}", "c.yaml:2: objective.kind: expected one of next_token,"},
      {"objective: {kind: masked}", "masked does not suit the mask of model.family: decoder"},
      {"model: {family: prefix}\nobjective: {kind: blank_infilling}",
       "model.span_positions: true"}};
  for (const auto& [yaml, expected] : cases) EXPECT_THAT(refusal(yaml), HasSubstr(expected));
  EXPECT_THAT(refusal("", {"train.steps=-1"}), HasSubstr("command line: train.steps: expected"));
  EXPECT_THAT(refusal("", {"train.steps"}), HasSubstr("Write key.path=value"));
  EXPECT_THAT(refusal("data: {path: !!binary 6é==}"), HasSubstr("must be in base64"));
}

}  // namespace
}  // namespace tapeformer
