#include "train/lab/neurons.h"

#include <algorithm>
#include <numeric>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "nn/stack.h"
#include "train/data/batch.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/plot/figures.h"

namespace tapeformer {
namespace {

constexpr int64_t kPathSteps = 20;
constexpr size_t kPromoted = 6, kFirings = 5;

std::string ffn_of(const PromptProbe& probe, int64_t layer) {
  return probe.model().last_stack().layers()[layer].module.name() + ".ffn";
}

// [1, length, 1], with a 1 at the answer's position.
Var answer_mask(const PromptProbe& probe) {
  std::vector<float> mask(probe.example().tokens.size());
  mask[probe.place()] = 1;
  return Var(Tensor::from_floats({1, std::ssize(mask), 1}, mask));
}

// Row k of one batch has the layer's activations scaled by (k + 1) / 20, so one backward pass gives
// the gradient at each point of the path from zero.
void score_layer(const PromptProbe& probe, int64_t layer, std::vector<Neuron>& all) {
  std::vector<float> path(kPathSteps);
  for (int64_t k = 0; k < kPathSteps; ++k) path[k] = static_cast<float>(k + 1) / kPathSteps;
  const Var here = answer_mask(probe);
  Var activations, scaled;
  Hooks hooks;
  hooks.edit(ffn_of(probe, layer) + ".neurons", [&](const Site&, const Var& x) {
    activations = slice(Var(x.value()), 1, probe.place(), probe.place() + 1);
    scaled = Var::leaf((activations * Var(Tensor::from_floats({kPathSteps, 1, 1}, path))).value());
    return x * (1 - here) + scaled * here;
  });
  {
    Tape tape;
    tape.backward(sum(probe.probabilities(kPathSteps, &hooks)));
  }
  const std::vector<float> scores =
      mean(activations * Var(scaled.gradient()), 0).value().to_vector();
  for (int64_t i = 0; i < std::ssize(scores); ++i)
    all.push_back({layer, i, scores[i], activations.value().floats()[i]});
}

double probability_when_scaled(const PromptProbe& probe, const std::vector<Neuron>& neurons,
                               float factor) {
  Hooks hooks;
  hooks.edit(probe.model().last_stack().name() + ".blocks.*.ffn.neurons", [&](const Site& site,
                                                                              const Var& x) {
    const Tensor edited = x.value().clone();
    for (const Neuron& neuron : neurons) {
      if (neuron.layer == site.layer)
        edited.mutable_floats()[probe.place() * edited.columns() + neuron.index] *= factor;
    }
    return Var(edited);
  });
  return probe.probabilities(1, &hooks).value().item();
}

// What each neuron writes is added once more to the last stream, past all later layers. Unlike a
// product with the embedding table, this also serves heads with a layer of their own, like BERT's.
void find_promoted(const PromptProbe& probe, std::vector<Neuron>& neurons) {
  const Transformer& model = probe.model();
  Var stream;
  Hooks hooks;
  hooks.read(model.last_stack().name() + ".output", [&](const Site&, const Var& x) {
    stream = slice(x, 1, probe.place(), probe.place() + 1);
  });
  const Var logits = probe.logits(1, &hooks);
  for (Neuron& neuron : neurons) {
    const Var& down = model.parameters().find(ffn_of(probe, neuron.layer) + ".down.weight");
    const Var written = reshape(slice(down, 1, neuron.index, neuron.index + 1), stream.shape()) *
                        static_cast<float>(neuron.activation);
    const std::vector<float> gains =
        (model.head(model.last_stack().finish(Stream(stream + written))) - logits)
            .value()
            .to_vector();
    Ids ids(std::min<int64_t>(std::ssize(gains), probe.task().tokenizer().size()));
    std::iota(ids.begin(), ids.end(), 0);
    neuron.promotes.resize(std::min(kPromoted, ids.size()));
    const auto gain = [&](int32_t id) { return gains[id]; };
    std::ranges::partial_sort_copy(ids, neuron.promotes, std::greater(), gain, gain);
  }
}

// Keeps a window's strongest place if it is among the neuron's strongest so far.
void keep_firing(Neuron& neuron, const Tensor& activations, std::span<const int32_t> tokens,
                 const Tokenizer& tokenizer) {
  constexpr int64_t kBefore = 10, kAfter = 4;
  const double sign = neuron.activation < 0 ? -1 : 1;
  const auto at = [&](int64_t place) {
    return activations.floats()[place * activations.columns() + neuron.index];
  };
  int64_t best = 0;
  for (int64_t place = 0; place < std::ssize(tokens); ++place) {
    if (sign * at(place) > sign * at(best)) best = place;
  }
  const auto text = [&](int64_t first, int64_t end) {
    first = std::max<int64_t>(0, first);
    return valid_utf8(tokenizer.decode(
        tokens.subspan(first, std::min<int64_t>(end, std::ssize(tokens)) - first)));
  };
  neuron.firings.push_back({at(best), text(best - kBefore, best),
                            token_label(tokenizer, tokens[best]),
                            text(best + 1, best + 1 + kAfter)});
  std::ranges::stable_sort(neuron.firings, std::greater(),
                           [&](const Neuron::Firing& firing) { return sign * firing.activation; });
  neuron.firings.resize(std::min(kFirings, neuron.firings.size()));
}

std::string neuron_name(const Neuron& neuron) {
  return fmt::format("layer {} neuron {}", neuron.layer, neuron.index);
}

}  // namespace

KnowledgeNeurons find_neurons(const PromptProbe& probe, int64_t count) {
  const ModelConfig& config = probe.model().config();
  if (config.inner_width() == 0) refuse("this model has no FFN, so it has no neurons");
  if (config.experts > 1) refuse("neurons needs a dense FFN, and this model has experts");
  std::vector<Neuron> all;
  for (int64_t layer = 0; layer < std::ssize(probe.model().last_stack().layers()); ++layer) {
    check_for_stop();
    show_status(fmt::format("scoring the neurons of layer {}", layer));
    score_layer(probe, layer, all);
  }
  std::ranges::stable_sort(all, std::greater(), &Neuron::score);
  all.resize(std::min<int64_t>(count, std::ssize(all)));
  find_promoted(probe, all);
  return {all, probe.probabilities().value().item(), probability_when_scaled(probe, all, 0),
          probability_when_scaled(probe, all, 2)};
}

void find_firings(const PromptProbe& probe, const std::string& text, std::vector<Neuron>& neurons) {
  const Transformer& model = probe.model();
  if (model.stacks().size() > 1)
    refuse("--text needs a model of one stack: this decoder's neurons also depend on a source");
  const Ids ids = probe.task().tokenizer().encode(text);
  if (ids.empty()) refuse("the file given to --text has no text");
  const int64_t window =
      std::min<int64_t>(64, model.config().context - std::ssize(probe.task().framed({})));
  for (int64_t first = 0; first < std::ssize(ids); first += window) {
    check_for_stop();
    show_status(fmt::format("reading token {} of {}", first, ids.size()));
    const Example example{probe.task().framed(
        {ids.begin() + first, ids.begin() + std::min<int64_t>(first + window, std::ssize(ids))})};
    Hooks hooks;
    hooks.read(Site::kNeurons, [&](const Site& site, const Var& x) {
      for (Neuron& neuron : neurons) {
        if (neuron.layer == site.layer)
          keep_firing(neuron, x.value(), example.tokens, probe.task().tokenizer());
      }
    });
    ModelInput input = collate({&example, 1}).input;
    input.hooks = &hooks;
    model.hidden(input);
  }
}

Table neurons_table(const KnowledgeNeurons& found, const Tokenizer& tokenizer) {
  Table table = {{"layer", "neuron", "score", "activation", "promotes"}};
  for (const Neuron& neuron : found.neurons) {
    std::string promotes;
    for (const int32_t id : neuron.promotes)
      promotes += (promotes.empty() ? "" : " ") + token_label(tokenizer, id);
    table.push_back({std::to_string(neuron.layer), std::to_string(neuron.index),
                     short_number(neuron.score), short_number(neuron.activation), promotes});
  }
  return table;
}

Page neurons_page(const KnowledgeNeurons& found, const PromptProbe& probe,
                  const std::string& prompt) {
  const Tokenizer& tokenizer = probe.task().tokenizer();
  Page page("The neurons behind one answer");
  page.heading("Findings");
  page.list({fmt::format("After “{}”, the answer “{}” has a probability of {:.1f}%.", prompt,
                         token_label(tokenizer, probe.answer()), 100 * found.probability),
             fmt::format("The highest score is that of {}.", neuron_name(found.neurons.front())),
             fmt::format("With the top {} set to zero at the answer's position, the probability is "
                         "{:.1f}%. With them doubled, it is {:.1f}%.",
                         found.neurons.size(), 100 * found.suppressed, 100 * found.amplified)});
  page.heading("Neurons");
  page.paragraph(
      "A score is a neuron's share of the answer's probability, by integrated gradients. It "
      "promotes the tokens whose logits rise most when its output goes straight to the head.");
  BarChart scores{"The highest scores", "score"};
  for (const Neuron& neuron : found.neurons)
    scores.bars.emplace_back(neuron_name(neuron), neuron.score);
  page.figure("scores", draw(scores));
  const std::vector<std::pair<std::string, double>> effects = {{"suppressed", found.suppressed},
                                                               {"unchanged", found.probability},
                                                               {"amplified", found.amplified}};
  page.figure("effects", draw(BarChart{"What they do to the answer", "probability", effects}));
  page.table(neurons_table(found, tokenizer));
  if (found.neurons.front().firings.empty()) return page;
  page.heading("Where each fires most");
  for (const Neuron& neuron : found.neurons) {
    Table table = {{"activation", "before", "token", "after"}};
    for (const Neuron::Firing& firing : neuron.firings)
      table.push_back({short_number(firing.activation), firing.before, firing.token, firing.after});
    page.begin_fold(neuron_name(neuron), &neuron == &found.neurons.front());
    page.table(table);
    page.end_fold();
  }
  return page;
}

}  // namespace tapeformer
