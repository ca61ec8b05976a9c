// Usage: encode_texts TOKENIZER_JSON REQUEST_JSON
// Prints the ids of each text in {"texts": [...], "special": [tokens to add first]}, or the ids and
// types of {"pair": [ids, ids]}.

#include <iostream>

#include "train/io/files.h"
#include "train/io/json.h"
#include "train/tokenizers/tokenizer.h"

int main(int argc, char** argv) try {
  using namespace tapeformer;
  check(argc == 3, "expected two files");
  const Json request = Json::parse(read_text(argv[2]));
  Json result = Json::array();
  if (request.contains("pair")) {
    const Tokenizer tokenizer(read_text(argv[1]), argv[1]);
    const FramedPair pair = tokenizer.framed(request["pair"][0], request["pair"][1]);
    result = {pair.ids, pair.types};
  } else {
    const Tokenizer tokenizer =
        Tokenizer::from_file(argv[1]).with_special_tokens(request["special"]);
    const Tokenizer::Encode encode = tokenizer.encoder();
    for (const Json& text : request["texts"])
      result.push_back(tokenizer.framed(encode(text.get<std::string>())));
  }
  std::cout << result;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 2;
}
