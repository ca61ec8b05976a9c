#include "train/lab/neurons.h"

#include "core/check.h"
#include "train/cli/command.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/models/compute.h"

namespace tapeformer::cli {
namespace {

struct Neurons {
  Positionals model;
  std::string prompt, text, out;
  std::optional<std::string> answer;
  int64_t top = 20;
  bool json = false;

  Command describe() {
    return {
        "neurons", "Find the FFN neurons behind an answer",
        "hf:google-bert/bert-base-cased --prompt 'The capital of France is [MASK].' --answer Paris",
        model.as_model(
            {{"--prompt", &prompt, "The text before the answer; for an encoder, with a [MASK]",
              true},
             {"--answer", &answer, "The token to explain; by default the likeliest"},
             {"--top", &top, "How many neurons to list, suppress and amplify", false, 1, 1000},
             {"--text", &text, "A text file, in which to find where each fires most"},
             {"--out", &out, "Also write a page to this HTML file"},
             {"--json", &json, "Print JSON"}})};
  }

  static OrderedJson to_json(const KnowledgeNeurons& found, const PromptProbe& probe) {
    const auto text_of = [&](int32_t id) {
      return valid_utf8(probe.task().tokenizer().decode({&id, 1}));
    };
    OrderedJson result = {{"answer", text_of(probe.answer())},
                          {"probability", found.probability},
                          {"suppressed", found.suppressed},
                          {"amplified", found.amplified}};
    for (const Neuron& neuron : found.neurons) {
      OrderedJson entry = {{"layer", neuron.layer},
                           {"neuron", neuron.index},
                           {"score", neuron.score},
                           {"activation", neuron.activation}};
      for (const int32_t id : neuron.promotes) entry["promotes"].push_back(text_of(id));
      for (const Neuron::Firing& firing : neuron.firings) {
        entry["fires"].push_back({{"activation", firing.activation},
                                  {"before", firing.before},
                                  {"token", firing.token},
                                  {"after", firing.after}});
      }
      result["neurons"].push_back(entry);
    }
    return result;
  }

  int run() const {
    if (!out.empty()) Page::check_replaceable(out);
    if (!text.empty() && out.empty() && !json)
      refuse("--text needs --out or --json, to show what it finds");
    const StoredModel stored = open_for_answers(model.path, model.overrides);
    const UseCompute in_use(choose_compute(stored.config).in_f32());
    const std::string searched = text.empty() ? "" : read_text(text, stored.input.encoding);
    const PromptProbe probe(stored, prompt, answer);
    KnowledgeNeurons found = find_neurons(probe, top);
    if (!text.empty()) find_firings(probe, searched, found.neurons);
    if (!out.empty()) neurons_page(found, probe, prompt).save(out);
    if (json) {
      print(format_result(to_json(found, probe), true));
      return 0;
    }
    print(format_text_table(neurons_table(found, stored.text_tokenizer())));
    print(fmt::format(
        "\n'{}' has a probability of {:.3g}: {:.3g} with these suppressed, {:.3g} amplified\n",
        token_label(stored.text_tokenizer(), probe.answer()), found.probability, found.suppressed,
        found.amplified));
    return 0;
  }
};

}  // namespace

Command neurons_command() { return make_command<Neurons>(); }

}  // namespace tapeformer::cli
