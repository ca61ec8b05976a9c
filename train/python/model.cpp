// Models and their hooks.

#include "autograd/tape.h"
#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/data/audio.h"
#include "train/data/batch.h"
#include "train/data/records.h"
#include "train/engine/model_scores.h"
#include "train/engine/zero_shot.h"
#include "train/models/conversation.h"
#include "train/models/export.h"
#include "train/models/prediction.h"
#include "train/python/bindings.h"
#include "train/tasks/transcriber.h"

namespace tapeformer::python {
namespace {

using Strings = std::vector<std::string>;
using Path = std::filesystem::path;

// Runs `work` on a model, on its own device and threads, and in its own precision.
template <typename Work>
auto use_model(const Model& model, nb::handle display, const Work& work) {
  std::optional<decltype(work())> result;
  PythonListener(display).run([&] {
    const UseCompute in_use(model.compute());
    std::optional<NoTape> as_a_constant;  // only the run's model learns
    if (is_inside_objective()) as_a_constant.emplace();
    result = work();
  });
  return *std::move(result);
}

// Each of `sequences` is a text or a list of ids or, for a model of speech, the path of a clip.
ModelInput input_of(const Model& model, const nb::list& sequences,
                    const std::optional<nb::list>& decoder_ids) {
  if (sequences.empty()) refuse("there is no sequence to read");
  if (decoder_ids && decoder_ids->size() != sequences.size())
    refuse("there are {} sequences, but decoder ids for {}", sequences.size(), decoder_ids->size());
  std::vector<Example> examples;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const nb::handle sequence = sequences[i];
    const bool is_text = nb::isinstance<nb::str>(sequence);
    const bool is_clip = is_text && model.config().model.input() == InputKind::kAudio;
    const Ids ids = is_clip   ? Ids{0}
                    : is_text ? model.sequence_of(utf8_of(sequence))
                              : ids_of(sequence);
    examples.push_back(
        model.example(ids, decoder_ids ? std::optional(ids_of((*decoder_ids)[i])) : std::nullopt));
    if (is_clip)
      examples.back().clip = std::make_shared<Clip>(nb::cast<Path>(sequence), model.config().model);
  }
  return collate(examples).input;
}

// The logits, unless only `sites` are wanted; and copies of the values at those, by name.
auto forward(const Model& model, const nb::list& sequences,
             const std::optional<nb::list>& decoder_ids, nb::handle functions, const Strings& sites,
             nb::handle display) {
  if (sites.empty()) check_has_head(model.stored());
  ModelInput input = [&] {
    const UseCompute in_use(model.compute());
    return input_of(model, sequences, decoder_ids);
  }();
  Hooks hooks = hooks_of(functions);
  std::vector<std::pair<std::string, Var>> seen;
  for (const std::string& pattern : sites)
    hooks.read(pattern, [&](const Site& site, const Var& x) { seen.emplace_back(site.name(), x); });
  input.hooks = &hooks;
  Var logits = use_model(model, display, [&] { return model.transformer()(input); });
  return std::pair(std::move(logits), std::move(seen));
}

Model::Sampling sampling_of(int64_t tokens, double temperature, int64_t top_k, double top_p,
                            uint64_t seed) {
  if (!(tokens >= 0 && temperature >= 0 && top_k >= 0 && top_p >= 0 && top_p <= 1))
    refuse("tokens, temperature and top_k must be 0 or more, and top_p from 0 to 1");
  return {tokens, {temperature, top_k, top_p}, seed};
}

std::string chat(const Model& model, const std::string& json, int64_t tokens, double temperature,
                 int64_t top_k, double top_p, uint64_t seed, nb::handle display) {
  return use_model(model, display, [&] {
    Row row;
    row.values["prompt"] = parse_ordered_json(json, row.place = "messages");
    Conversation conversation(model, sampling_of(tokens, temperature, top_k, top_p, seed));
    Dialogue dialogue = dialogue_of(row);
    std::string answer =
        conversation.answer(dialogue, [](const std::string&) { check_for_stop(); });
    if (!conversation.remark().empty()) note(conversation.remark());
    return answer;
  });
}

// `rows` are a JSON array, as bytes, or else the path of a file.
void run_predictor(const Model& model, const Predictor::Options& options, nb::handle rows,
                   nb::handle display, const Predictor::Write& write) {
  const bool is_file = !nb::isinstance<nb::bytes>(rows);
  const Path file = is_file ? nb::cast<Path>(rows) : Path();
  const std::string json = is_file ? "" : nb::borrow<nb::bytes>(rows).c_str();
  use_model(model, display, [&] {
    const Predictor predictor(model, options);
    is_file ? predictor.run(file, model.stored().input, write)
            : predictor.run(parse_ordered_json(with_null_for_non_finite(json), "rows"), write);
    return true;
  });
}

// `rows` are as for run_predictor. The scores come as JSON.
std::string evaluate_task(const Model& model, nb::handle rows, nb::handle display) {
  const bool is_file = !nb::isinstance<nb::bytes>(rows);
  const Path file = is_file ? nb::cast<Path>(rows) : Path();
  const std::string json = is_file ? "" : nb::borrow<nb::bytes>(rows).c_str();
  return use_model(model, display, [&] {
    const std::vector<ZeroShotRow> task =
        is_file ? read_zero_shot_rows(file, model.stored().input)
                : zero_shot_rows_of(parse_ordered_json(with_null_for_non_finite(json), "rows"));
    return evaluate_zero_shot(model, task).dump();
  });
}

// `write` gets each result as JSON.
void predict(const Model& model, nb::handle rows, int64_t tokens, const Names& keep,
             nb::handle write, nb::handle display) {
  run_predictor(model, {.tokens = std::max<int64_t>(1, tokens), .keep = keep}, rows, display,
                [&](const OrderedJson& result) {
                  const std::string line = result.dump();
                  const nb::gil_scoped_acquire locked;
                  write(line);
                });
}

Array embed(const Model& model, nb::handle rows, nb::handle display) {
  std::vector<float> values;
  run_predictor(model, {.use = Use::kEmbed}, rows, display, [&](const OrderedJson& result) {
    values.insert(values.end(), result["embedding"].begin(), result["embedding"].end());
  });
  const int64_t width = model.config().model.width;
  return array_of(Tensor::from_floats({std::ssize(values) / width, width}, values));
}

Strings translate(const Model& model, nb::handle rows, int64_t beams, nb::handle display) {
  if (beams < 1 || beams > 256) refuse("beams must be from 1 to 256, not {}", beams);
  Strings answers;
  run_predictor(model, {.use = Use::kTranslate, .beams = beams}, rows, display,
                [&](const OrderedJson& result) { answers.push_back(result["answer"]); });
  return answers;
}

std::string transcribe(const Model& model, const Path& file,
                       const std::optional<std::string>& language, bool timestamps,
                       nb::handle display) {
  return use_model(model, display, [&] {
    OrderedJson utterances = OrderedJson::array();
    std::string text;
    model.transcribe(file, {language, timestamps}, [&](const Utterance& said) {
      text += said.text;
      utterances.push_back(
          {{"start", said.start}, {"end", said.end}, {"text", tidy_transcript(said.text)}});
    });
    return (timestamps ? utterances : OrderedJson(tidy_transcript(text))).dump();
  });
}

// The prompts are all texts, or all ids. `write` gets a prompt's index, and a piece of text or an
// id.
void generate(const Model& model, const nb::list& prompts, int64_t tokens, double temperature,
              int64_t top_k, double top_p, uint64_t seed, nb::handle functions, nb::handle write,
              nb::handle display) {
  const Hooks hooks = hooks_of(functions);
  Model::Sampling sampling = sampling_of(tokens, temperature, top_k, top_p, seed);
  if (!functions.is_none()) sampling.hooks = &hooks;
  Strings texts;
  std::vector<Ids> ids;
  for (const nb::handle prompt : prompts)
    nb::isinstance<nb::str>(prompt) ? texts.push_back(utf8_of(prompt))
                                    : ids.push_back(ids_of(prompt));
  if (!texts.empty() && !ids.empty())
    throw nb::type_error("the prompts must be all texts, or all lists of ids");
  const auto hand_over = [&](int64_t prompt, const auto& piece) {
    check_for_stop();
    const nb::gil_scoped_acquire locked;
    write(prompt, piece);
  };
  use_model(model, display, [&] {
    ids.empty() ? model.sample(texts, sampling, hand_over)
                : model.sample_ids(ids, sampling, hand_over);
    return true;
  });
}

}  // namespace

Hooks hooks_of(nb::handle functions) {
  Hooks hooks;
  if (functions.is_none()) return hooks;
  for (const nb::handle entry : functions.attr("items")()) {
    if (!nb::isinstance<nb::str>(entry[0]) || !nb::isinstance<nb::callable>(entry[1]))
      throw nb::type_error("hooks is a dict from a site's name to a function");
    hooks.edit(utf8_of(entry[0]), [function = SharedPyObject(entry[1])](const Site&, const Var& x) {
      const nb::gil_scoped_acquire locked;
      const nb::object result =
          PythonListener::call_within_step(function.get(), nb::cast(x, nb::rv_policy::copy));
      return result.is_none() ? Var() : var_of(result);
    });
  }
  return hooks;
}

void bind_model(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  struct InUse {
    std::unique_ptr<UseCompute> scope;
  };
  nb::class_<InUse>(module, "InUse").def("close", [](InUse& in_use) { in_use.scope.reset(); });
  nb::class_<Model>(module, "Model")
      .def("use",
           [](const Model& model) { return InUse{std::make_unique<UseCompute>(model.compute())}; })
      .def_static("load",
                  [](const Path& path, const Strings& overrides, nb::handle display) {
                    std::optional<Model> model;
                    PythonListener(display).run([&] { model = Model::load(path, overrides); });
                    return *std::move(model);
                  })
      .def_static("untrained",
                  [](nb::handle settings) {
                    Config config;
                    apply_settings(settings_of(settings), config);
                    const nb::gil_scoped_release unlocked_now;
                    return Model(config);
                  })
      .def("yaml", [](const Model& model) { return to_yaml(model.config()); })
      .def(
          "parameters", [](const Model& model) { return &model.transformer().parameters(); },
          nb::rv_policy::reference_internal)
      .def("encode", &Model::encode, unlocked)
      .def("decode", [](const Model& model,
                        const Integers& ids) { return text_of(model.decode(ids_of(ids))); })
      .def("forward", forward, "sequences"_a, "decoder_ids"_a.none(), "hooks"_a.none(), "sites"_a,
           "display"_a)
      .def("generate", generate, "prompts"_a, "tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "seed"_a, "hooks"_a.none(), "write"_a, "display"_a)
      .def("chat", chat)
      .def("predict", predict)
      .def("transcribe", transcribe, "file"_a, "language"_a.none(), "timestamps"_a, "display"_a)
      .def("evaluate",
           [](const Model& model, const Paths& files, nb::handle display) {
             return use_model(model, display, [&] { return evaluate_model(model, files).dump(); });
           })
      .def("evaluate_task", evaluate_task)
      .def("embed", embed)
      .def("translate", translate)
      .def("fill",
           [](const Model& model, const std::string& text, int64_t top, nb::handle display) {
             if (top < 1) refuse("top must be 1 or more, not {}", top);
             std::vector<std::vector<std::pair<nb::str, double>>> blanks;
             for (const auto& candidates :
                  use_model(model, display, [&] { return model.fill(text, top); })) {
               blanks.emplace_back();
               for (const Candidate& each : candidates)
                 blanks.back().emplace_back(text_of(each.text), each.probability);
             }
             return blanks;
           })
      .def("save", &Model::save, unlocked);
  module.def(
      "export",
      [](const std::variant<const Model*, Path>& model, const std::string& format, const Path& out,
         const std::optional<std::string>& dtype, bool kv_cache, nb::handle display) {
        PythonListener(display).run([&] {
          const auto* loaded = std::get_if<const Model*>(&model);
          export_model(
              loaded != nullptr ? (*loaded)->snapshot() : open_model(std::get<Path>(model)), format,
              out, dtype, kv_cache);
        });
      },
      "model"_a, "format"_a, "out"_a, "dtype"_a.none(), "kv_cache"_a, "display"_a);
}

}  // namespace tapeformer::python
