#include <cmath>

#include "core/check.h"
#include "train/cli/command.h"
#include "train/data/audio.h"
#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/tasks/transcriber.h"

namespace tapeformer::cli {
namespace {

std::string subtitle_time(double seconds) {
  const int64_t ms = std::llround(1000 * seconds);
  return fmt::format("{:02}:{:02}:{:02},{:03}", ms / 3'600'000, ms / 60'000 % 60, ms / 1000 % 60,
                     ms % 1000);
}

struct Transcribe {
  Positionals model;
  TranscriberOptions options;

  Command describe() {
    std::vector<Option> all = model.as_model(
        {{"--language", &options.language,
          "Its code, such as en; by default the one trained with, or else detected"},
         {"--timestamps", &options.timestamps, "Print subtitles in the SRT format"}});
    all[1] = {"FILE", &model.overrides, "Audio files, and any overrides such as train.threads=1",
              true};
    return {"transcribe", "Print the words of each recording, on a line",
            "hf:openai/whisper-tiny talk.mp3", all};
  }

  int run() const {
    Strings files, overrides;
    for (const std::string& word : model.overrides) {
      const bool is_setting = word.starts_with("train.") && word.find('=') != std::string::npos;
      (is_setting ? overrides : files).push_back(word);
    }
    if (files.empty() || (options.timestamps && files.size() > 1))
      refuse("give {} audio file", options.timestamps ? "--timestamps just one" : "at least one");
    for (const std::string& file : files)
      Recording(file).peek(1);  // so that a bad one costs no time
    const Model loaded(open_model(model.path, overrides));
    for (const std::string& file : files) {
      std::string text;
      int count = 0;
      loaded.transcribe(file, options, [&](const Utterance& said) {
        text += said.text;
        if (!options.timestamps) return;
        print(fmt::format("{}\n{} --> {}\n{}\n\n", ++count, subtitle_time(said.start),
                          subtitle_time(said.end), tidy_transcript(said.text)));
      });
      if (!options.timestamps) print(tidy_transcript(text) + "\n");
    }
    return 0;
  }
};

}  // namespace

Command transcribe_command() { return make_command<Transcribe>(); }

}  // namespace tapeformer::cli
