#include "train/models/conversation.h"

#include <algorithm>

#include "autograd/tape.h"

namespace tapeformer {

Conversation::Conversation(const Model& model, const Model::Sampling& sampling)
    : model_(model),
      format_(model.task()),
      sampling_(sampling),
      random_(Random(sampling.seed).fork("sample")) {
  if (!model.config().model.predicts_tokens())
    refuse("this model gives labels or vectors, and no tokens. Use predict");
}

// The cache is of no use if old turns were dropped, or the template has rewritten them.
void Conversation::read(const Ids& ids) {
  const bool goes_on =
      generator_ && model_.config().model.family == Family::kDecoder &&
      generator_->tokens().size() <= ids.size() &&
      std::ranges::equal(generator_->tokens(), std::span(ids).first(generator_->tokens().size()));
  if (goes_on) {
    generator_->extend_prompt(std::span(ids).subspan(generator_->tokens().size()));
  } else {
    generator_.emplace(model_.transformer(), Prompt{ids});
  }
}

std::string Conversation::answer(Dialogue& dialogue,
                                 const std::function<void(const std::string&)>& write) {
  const UseCompute in_use(model_.compute());
  const int64_t context = model_.config().model.context;
  ChatPrompt prompt = format_.prompt(dialogue, context, context);
  read(prompt.ids);
  TextStream stream(model_.task().tokenizer());
  std::string whole;
  const auto add = [&](const std::string& piece) {
    whole += piece;
    write(piece);
  };
  const GenerationOptions options{
      .max_tokens = sampling_.tokens,
      .ends = format_.end_tokens(),
      .sampling = sampling_.options,
      .randoms = {&random_, 1},
      .on_token = [&](const Draft& draft) { add(stream.feed(draft.answer.back())); }};
  Continuation written = generate(*generator_, options).front();
  // An answer that fills the context goes on after fewer old turns.
  while (!written.ended && std::ssize(written.ids) < sampling_.tokens && prompt.can_be_shorter) {
    prompt = format_.prompt(dialogue, std::ssize(prompt.ids) / 2, context);
    read(prompt.ids);
    for (const int32_t id : written.ids) generator_->append(id);
    written = generate(*generator_, options).front();
  }
  add(stream.finish());
  remark_.clear();
  if (!written.ended) {
    remark_ = std::ssize(written.ids) == sampling_.tokens ? "(cut off at the limit of tokens)"
                                                          : "(cut off at the end of the context)";
  } else if (prompt.dropped > 0 && !std::exchange(has_forgotten_, true)) {
    remark_ = "(the model no longer sees the oldest turns, as its context is full)";
  }
  dialogue.remove_oldest(prompt.dropped);
  dialogue.add(chat_message("assistant", whole));
  return whole;
}

}  // namespace tapeformer
