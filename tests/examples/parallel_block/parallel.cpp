// The tapeformer program with one more block, whose attention and FFN run side by side, as in
// GPT-J.
//
//   parallel train quickstart model.block=parallel data.path=book.txt
//   parallel sweep sweep.yaml data.path=book.txt --out runs/parallel

#include "train/tapeformer.h"

using namespace tapeformer;

class ParallelBlock : public Module {
 public:
  ParallelBlock(const Module& parent, std::string_view name, const ModelConfig& config,
                const BlockOptions& options)
      : Module(parent, name),
        norm_(*this, "norm", config),
        attention_(*this, "attention", config, options),
        ffn_(*this, "ffn", config, options) {}

  Var operator()(const Var& x, const Pass& pass) const {
    const Var h = norm_(x);
    return x + attention_(h, pass) + ffn_(h, pass);
  }

 private:
  LayerNorm norm_;
  Attention attention_;
  FeedForward ffn_;
};

int main(int argc, char** argv) {
  register_block<ParallelBlock>("parallel", {.cache = true});
  return run_program(argc, argv);
}
