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

// All is read again if old turns were dropped, or the template has rewritten them.
void Conversation::read(const Ids& ids) {
  const bool goes_on = generator_ && model_.config().model.family == Family::kDecoder &&
                       std::ranges::mismatch(ids_, ids).in1 == ids_.end();
  if (goes_on) {
    generator_->extend_prompt(std::span(ids).subspan(ids_.size()));
  } else {
    generator_.emplace(model_.transformer(), Prompt{ids});
  }
  ids_ = ids;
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
  const auto append = [&](int32_t id) {
    generator_->append(id);
    ids_.push_back(id);
  };
  Ids written;
  bool has_ended = false;
  while (std::ssize(written) < sampling_.tokens) {
    if (std::ssize(ids_) > context) {
      if (!prompt.can_be_shorter) break;
      prompt = format_.prompt(dialogue, std::ssize(prompt.ids) / 2, context);
      read(prompt.ids);
      for (const int32_t id : written) append(id);
    }
    const int32_t token = sample_token(generator_->logits(), sampling_.options, random_);
    has_ended = std::ranges::count(format_.end_tokens(), token) > 0;
    if (has_ended) break;
    append(token);
    written.push_back(token);
    add(stream.feed(token));
  }
  add(stream.finish());
  remark_.clear();
  if (!has_ended) {
    remark_ = std::ssize(written) == sampling_.tokens ? "(cut off at the limit of tokens)"
                                                      : "(cut off at the end of the context)";
  } else if (prompt.dropped > 0 && !std::exchange(has_forgotten_, true)) {
    remark_ = "(the model no longer sees the oldest turns, as its context is full)";
  }
  dialogue.remove_oldest(prompt.dropped);
  dialogue.add(chat_message("assistant", whole));
  return whole;
}

}  // namespace tapeformer
