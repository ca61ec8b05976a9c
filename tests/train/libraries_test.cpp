// What the bare program does where the Python package would call a library.

#include "train/io/libraries.h"

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/models/loading.h"

namespace tapeformer {
namespace {

TEST(Libraries, TheBareProgramNamesTheRemedy) {
  EXPECT_THAT(message_of([] { open_model("hf:an-org/a-name"); }),
              HasSubstr("hf:an-org/a-name: downloading a model needs our Python package"));
  EXPECT_THAT(message_of([] { libraries().render_chat("", "[]", "{}", false); }),
              HasSubstr("pip install dist/"));
  EXPECT_THAT(message_of([] { libraries().open_parquet("a.parquet", {}); }),
              HasSubstr("dist/*.whl pyarrow"));
}

TEST(Libraries, HubNamesStayAsTypedAndMissingPathsGetAHint) {
  Config config, again;
  apply_settings(parse_overrides({"init_from=hf:an-org/a-name"}), config);
  apply_settings(parse_settings(to_yaml(config), "a file", "/some/folder"), again);
  EXPECT_THAT(again.init_from, ElementsAre("hf:an-org/a-name"));

  apply_settings(parse_overrides({"init_from=an-org/a-name"}), config);
  EXPECT_THAT(message_of([&] { return open_model(config.init_from[0]); }),
              HasSubstr("write hf:an-org/a-name"));
  EXPECT_TRUE(is_model("an-org/a-name"));
  EXPECT_FALSE(is_model("an-org/a-name.yaml"));
}

TEST(Libraries, AStoredForeignTokenizerOpensAndOneOfFormat1StillEncodes) {
  Json document = Json::parse(Tokenizer::bytes().json());
  const Json split = Json::parse(
      R"({"type": "Split", "pattern": {"Regex": "\\w+"}, "behavior": "Isolated", "invert": false})");
  document["pre_tokenizer"] = {{"type", "Sequence"},
                               {"pretokenizers", {split, document["pre_tokenizer"]}}};
  const Tokenizer foreign(document.dump(), "t.json");
  EXPECT_EQ(foreign.with_special_tokens({"<sep>"}).find_added("<sep>"), 256);
  EXPECT_EQ(foreign.bytes_of(' '), " ");
  EXPECT_THAT(message_of([&] { foreign.encode("a b"); }), HasSubstr("pip install dist/"));
  EXPECT_THAT(Tokenizer(document.dump(), "t.json", true).encode("a b"), ElementsAre('a', ' ', 'b'));
}

}  // namespace
}  // namespace tapeformer
