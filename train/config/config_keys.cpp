#include "train/config/config_keys.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "train/config/codecs.h"
#include "train/config/own_key_table.h"

namespace tapeformer {
namespace {

Codec<std::array<double, 2>> pair_of(const Codec<double>& inner) {
  const Codec<std::vector<double>> both = list(inner, 2, 2);
  return {both.accepts,
          [=](const RawValue& raw) {
            return std::array{both.read(raw)[0], both.read(raw)[1]};
          },
          [=](const std::array<double, 2>& pair) {
            return both.write({pair[0], pair[1]});
          }};
}

Codec<std::string> tokenizer_choice() {
  const std::string accepts = "char, byte, word, bpe, or the path of a tokenizer.json";
  const auto built_in = [](const std::string& word) {
    return word == "char" || word == "byte" || word == "word" || word == "bpe";
  };
  return {accepts,
          [=](const RawValue& raw) {
            const std::string& word = scalar_of(raw, accepts);
            if (built_in(word)) return word;
            if (word.find_first_of("./") == std::string::npos) {
              refuse("expected {}, but found '{}'", accepts, word);
            }
            return path().read(raw).string();
          },
          [=](const std::string& word) { return built_in(word) ? word : text().write(word); },
          true};
}

Codec<AttentionGate> gate_choice() {
  Codec<AttentionGate> codec = choice<AttentionGate>({"none", "head", "element"});
  codec.read = [by_name = codec.read](const RawValue& raw) {
    try {
      return boolean().read(raw) ? AttentionGate::kElement : AttentionGate::kNone;
    } catch (const InputError&) {
      return by_name(raw);
    }
  };
  return codec;
}

class KeyList {
 public:
  // A key that a resumed run may change, and one that it may not.
  template <typename Field, typename T>
  void free(const char* name, Field& field, const Codec<T>& codec, const char* meaning) {
    if constexpr (std::is_same_v<Field, std::optional<T>>) {
      free(name, field, unless_null(codec), meaning);
    } else {
      keys.push_back({name, codec.accepts, meaning, false,
                      [&field, read = codec.read](const RawValue& raw) { field = read(raw); },
                      [&field, write = codec.write] { return write(field); }, codec.is_text});
    }
  }
  template <typename Field, typename T>
  void fixed(const char* name, Field& field, const Codec<T>& codec, const char* meaning) {
    free(name, field, codec, meaning);
    keys.back().fixed = true;
  }

  std::vector<Key> keys;
};

Codec<double> positive() { return number(0, INFINITY, Ends::kOpenBelow); }
Codec<double> not_negative() { return number(0, INFINITY); }
Codec<double> cap() { return number(0, 1e9); }
Codec<double> under_one() { return number(0, 1, Ends::kOpenAbove); }
Codec<int64_t> count(int64_t least = 1) { return integer(least, 1'000'000'000); }

// clang-format off
void add_model_keys(KeyList& key, ModelConfig& c) {
  key.fixed("model.family", c.family, choice<Family>({"decoder", "prefix", "encoder", "encoder_decoder"}),
      "Which tokens see which; see [families](families.md).");
  key.fixed("model.layers", c.layers, integer(1, 10'000),
      "Blocks in the stack. In an encoder-decoder, in each stack.");
  key.fixed("model.encoder_layers", c.encoder_layers, integer(1, 10'000),
      "Blocks in an encoder-decoder's encoder. Unset: `layers`.");
  key.fixed("model.heads", c.heads, integer(1, 4096), "Query heads.");
  key.fixed("model.kv_heads", c.kv_heads, integer(1, 4096),
      "Key and value heads, for grouped-query attention. Unset: `heads`.");
  key.fixed("model.head_size", c.head_size, integer(1, 4096),
      "The size of an attention head. Unset: `width / heads`.");
  key.fixed("model.width", c.width, integer(1, 1 << 20), "The size of each token's vector (d_model).");
  key.fixed("model.ffn_width", c.ffn_width, integer(0, 1 << 22),
      "The FFN's inner width, or 0 for blocks of attention alone. Unset: 4 `width`; if gated, 8/3 `width` rounded up to a multiple of 32.");
  key.fixed("model.context", c.context, integer(1, 1 << 24), "The longest sequence, in tokens. Unless it is set, a new model of rows gets [one that fits them](rows.md#long-rows).");
  key.fixed("model.encoder_context", c.encoder_context, integer(1, 1 << 24),
      "The longest source of an encoder-decoder. For speech, 50 positions are a second. Unset: `context`.");
  key.fixed("model.mel_bins", c.mel_bins, integer(0, 201),
      "Makes that encoder read [speech](speech.md), as a spectrogram of so many bins. 0 for text.");
  key.fixed("model.vocab_size", c.vocab_size, integer(1, 1 << 24),
      "For `info`, `bench` and `probe` without data. In training the tokenizer decides.");
  key.fixed("model.block", c.block, text(),
      "`standard`, [`speedrun`](pretraining.md#what-the-recipes-do), or a block that your program registers; see [your own block](extending.md#your-own-block).");
  key.fixed("model.norm_placement", c.norm_placement, choice<NormPlacement>({"pre", "post", "deepnorm", "sandwich", "output", "none", "scaled", "mix", "hybrid", "keel"}),
      "Where the norms stand around each sub-layer; see [families](families.md#norm-placements).");
  key.fixed("model.norm", c.norm, choice<NormKind>({"layernorm", "rmsnorm", "dyt"}),
      "The kind of every norm. `dyt` is [Dynamic Tanh](families.md#norms-scales-gates-and-caps). For a model with none, set `norm_placement`.");
  key.fixed("model.norm_eps", c.norm_eps, number(1e-30, 1), "Added to the variance in every norm.");
  key.fixed("model.final_norm", c.final_norm, boolean(),
      "A norm after the last block. Unset: true, except under `post`, `deepnorm`, `keel` and `none`.");
  key.fixed("model.first_norm", c.first_norm, boolean(),
      "A norm before a stack's first attention. ModernBERT has none there, as its `embedding_norm` comes just before.");
  key.fixed("model.parallel_residual", c.parallel_residual, boolean(),
      "Attention and the FFN both read the block's input, as in GPT-NeoX.");
  key.fixed("model.residual", c.residual, choice<ResidualKind>({"add", "none", "mhc", "attention", "hc"}),
      "How sub-layers read and write the stream; see [families](families.md#residual-streams).");
  key.fixed("model.residual_streams", c.residual_streams, integer(2, 16),
      "The streams of `hc` and `mhc`.");
  key.fixed("model.residual_block_size", c.residual_block_size, integer(1, 30'000),
      "Under `attention`, the sub-layers that are summed into one source; 1 is the full form. Unset: an eighth of them, rounded up.");
  key.fixed("model.layer_scale", c.layer_scale, not_negative(),
      "The starting value of a trained scale on each sub-layer's update: about 0.1 for LayerScale, and 0 for ReZero. Unset: no scale.");
  key.fixed("model.experts", c.experts, integer(1, 1024),
      "FFNs in each block, behind a router; see [families](families.md#experts). 1 is the dense FFN.");
  key.fixed("model.active_experts", c.active_experts, integer(1, 1024),
      "How many of them each token goes through. Unset: 2, where there are that many.");
  key.fixed("model.shared_experts", c.shared_experts, integer(0, 1024),
      "Further experts that every token goes through.");
  key.fixed("model.activation", c.activation, choice<Activation>({"relu", "gelu", "gelu_tanh", "relu2", "swiglu", "geglu", "geglu_exact"}),
      "The FFN's non-linearity. `gelu` and `geglu_exact` have the exact GELU, and `geglu` its tanh form.");
  key.fixed("model.positions", c.positions, choice<Positions>({"learned", "sinusoidal", "rope", "relative", "none"}),
      "How order reaches the model. `relative` is T5's bias.");
  key.fixed("model.encoder_positions", c.encoder_positions, choice<Positions>({"learned", "sinusoidal", "rope", "relative", "none"}),
      "The same for an encoder-decoder's encoder. Unset: `positions`.");
  key.fixed("model.relative_bias", c.relative_bias, boolean(),
      "T5's bias as well as the other `positions`, as in MPNet.");
  key.fixed("model.span_positions", c.span_positions, boolean(),
      "GLM's second position table, for the place within a blank.");
  key.fixed("model.rope_base", c.rope_base, list(positive()),
      "The base of RoPE's frequencies. A list goes by layer, and repeats.");
  key.fixed("model.rope_scaling", c.rope_scaling, list(positive(), 0, 4),
      "Llama 3's longer context: [factor, low, high, original context], as in its `config.json`.");
  key.fixed("model.rope_fraction", c.rope_fraction, number(0, 1),
      "The share of each head's columns that RoPE turns. Pythia has 0.25.");
  key.fixed("model.window", c.window, list(integer(0, 1 << 24)),
      "A token sees only those fewer than this many places away; 0 for all. A list goes by layer, and repeats.");
  key.fixed("model.qk_norm", c.qk_norm, choice<QueryKeyNorm>({"none", "head", "full"}),
      "In self-attention, normalise queries and keys by head (Qwen3, Gemma 3) or whole (OLMo 2).");
  key.fixed("model.attention_scale", c.attention_scale, positive(),
      "Multiplies the attention scores. Unset: 1 / sqrt(`head_size`).");
  key.fixed("model.attention_gate", c.attention_gate, gate_choice(),
      "A sigmoid gate on attention's result, for each head or each element. `true` is `element`.");
  key.fixed("model.attention_cap", c.attention_cap, cap(),
      "A soft cap c on the attention scores, which become c tanh(s / c). Gemma 2 has 50; 0 is none.");
  key.fixed("model.logit_cap", c.logit_cap, cap(), "The same on the logits. Gemma 2 has 30.");
  key.fixed("model.embedding_scale", c.embedding_scale, positive(), "Multiplies the token embeddings.");
  key.fixed("model.embedding_norm", c.embedding_norm, boolean(),
      "A norm before the first block, as in BERT.");
  key.fixed("model.token_types", c.token_types, integer(0, 4096),
      "Rows in BERT's segment table. A pair's second text uses row 1.");
  key.fixed("model.tie_embeddings", c.tie_embeddings, boolean(), "The head uses the embedding's matrix.");
  key.fixed("model.head_transform", c.head_transform, boolean(),
      "BERT's matrix, activation and norm before the head. Unset: true for an encoder.");
  key.fixed("model.head_bias", c.head_bias, boolean(),
      "A bias on the logits. Unset: true where `head_transform` and `bias` are.");
  key.fixed("model.init", c.init, choice<InitScheme>({"gpt2", "normal", "xavier", "fan_in"}),
      "How the weights start; see [families](families.md#inits).");
  key.fixed("model.base_width", c.base_width, integer(1, 1 << 20),
      "Turns on [muP](lab.md#mup): the `width` at which the learning rate was tuned.");
  key.fixed("model.base_layers", c.base_layers, integer(1, 10'000),
      "The same for depth: the `layers` at which it was tuned.");
  key.fixed("model.zero_init_outputs", c.zero_init_outputs, boolean(),
      "Start each sub-layer's last matrix, and an untied head, at zero.");
  key.fixed("model.induction_init", c.induction_init, boolean(),
      "Start with an [induction head](pretraining.md#what-the-recipes-do), so that the model copies from its context from the first steps.");
  key.fixed("model.bias", c.bias, boolean(), "Biases in the blocks' projections and in LayerNorm.");
  key.fixed("model.qkv_bias", c.qkv_bias, boolean(), "Biases on Q, K and V even without `bias`, as in Qwen2.");
  key.fixed("model.labels", c.labels, list(text(), 0),
      "The outputs of a classifier or a tagger, in order. Unset: those of the data, sorted.");
  key.fixed("model.pooling", c.pooling, choice<Pooling>({"none", "first", "mean", "last"}),
      "Which tokens make a text's one vector, for `classify` and `contrastive`. With `none`, the objective chooses.");
  key.fixed("model.pooler", c.pooler, choice<PoolerActivation>({"tanh", "relu", "transform"}),
      "The activation of the layer between an encoder's pooled vector and its labels. `transform` puts the layers of `head_transform` there, in a tagger too, as ModernBERT does.");
  key.fixed("model.normalize", c.normalize, boolean(), "An embedder's vectors have length 1.");
  key.free("model.dropout", c.dropout, under_one(), "On the embeddings and on each sub-layer's output.");
}

void add_data_keys(KeyList& key, DataConfig& c, ObjectiveConfig& objective) {
  key.free("data.path", c.path, list(path(), 0),
      "Files or folders of text, JSON, CSV, TSV or `.bin` tokens; see [data](data.md). Or a [toy](lab.md#toy-tasks). Required for training.");
  key.fixed("data.weights", c.weights, list(not_negative(), 0),
      "Each entry of `path`'s [share of the batches](data.md#mixing-sources), in proportion, as in `[3, 1]`. Unset: by their sizes.");
  key.free("data.include", c.include, list(text(), 0),
      "Patterns, such as `*.md`, for the files of a [folder](data.md#folders) to read. Unset: all that hold data.");
  key.free("data.exclude", c.exclude, list(text(), 0), "Patterns for the files and subfolders of a folder to leave out.");
  key.fixed("data.deduplicate", c.deduplicate, boolean(),
      "In running text, leave out each [document that repeats an earlier one](data.md#duplicates) exactly.");
  key.free("data.format", c.format, name_among({"auto", "text", "json", "jsonl", "csv", "tsv", "tsv_unquoted", "ids16", "ids32", "ids64"}),
      "How to read the files. `auto` goes by their names, and `text` is the raw file.");
  key.free("data.encoding", c.encoding, text(), "Any name that `iconv -l` lists.");
  key.fixed("data.tokenizer", c.tokenizer, tokenizer_choice(),
      "`char` and `word` cover both splits; a word is a run between white space. `bpe` is byte-level, and trained on up to 12 MiB of the training split.");
  key.fixed("data.vocab_size", c.vocab_size, integer(257, 1 << 24),
      "The most tokens that `bpe` makes, special ones included.");
  key.fixed("data.bpe_pattern", c.bpe_pattern, choice<BpePattern>({"gpt2", "qwen2"}),
      "How `bpe` cuts text into the words that no merge crosses. Ollama cuts the text of a Qwen3 model as `qwen2` does, whatever its file says.");
  key.fixed("data.validation_fraction", c.validation_fraction, number(0, 1, Ends::kOpenBelow),
      "The share of the data that is held out, from [each text](data.md#the-validation-split) or [each class of rows](rows.md#the-validation-split).");
  key.keys.back().read = [&c, read = key.keys.back().read](const RawValue& raw) { read(raw), c.enough_validation_rows.reset(); };
  key.fixed("data.enough_validation_rows", c.enough_validation_rows, count(),
      "Where that share is more rows than this, [fewer are held out](rows.md#the-validation-split): this many, or half the share if that is more. Setting `validation_fraction` after it clears it.");
  key.free("data.validation_path", c.validation_path, list(path(), 0),
      "Validation data in the form of `data.path`, in place of that share.");
  key.free("data.text_field", c.text_field, list(text(), 0),
      "The field or column of a row's text. A list of them is joined by line breaks. Setting it makes JSON of files that would be read as text. Unset: `text`.");
  key.free("data.pair_field", c.pair_field, text(), "That of a row's second text, or `none`. Unset: [a usual name](rows.md#columns).");
  key.free("data.label_field", c.label_field, list(text(), 0), "That of a row's label, score or tags, or [a column for each label](rows.md#several-labels). Unset: a usual name.");
  key.free("data.negative_field", c.negative_field, text(), "For `contrastive`: that of a row's hard negatives. Unset: a usual name.");
  key.free("data.source_field", c.source_field, text(), "For `pairs` in rows: the field of the source, or prompt.");
  key.free("data.target_field", c.target_field, text(), "For `pairs` in rows: the field of the target, or answer.");
  key.free("data.cache_folder", c.cache_folder, list(path(), 0, 1),
      "Where the tokens of large data are kept. Unset: `~/.cache/tapeformer`.");
  key.fixed("objective.kind", objective.kind, keyword(),
      "What the model learns to predict: one of the [objectives](families.md). `dpo`, `distill` and `grpo` have [keys of their own](post-training.md), such as `objective.beta`, `objective.teacher` and `objective.reward`. Unset: by family.");
  key.fixed("objective.mask_rate", objective.mask_rate, number(0, 0.5, Ends::kOpenBelow),
      "The share of tokens hidden by `masked`, `span_corruption` and `blank_infilling`.");
  key.fixed("objective.mean_span", objective.mean_span, number(1, 100),
      "The mean length of a hidden span.");
  key.fixed("objective.loss", objective.loss, choice<LabelLoss>({"auto", "cross_entropy", "squared_error", "binary", "multi_label"}),
      "For `classify`. `squared_error` and `binary` learn one score; `binary` is the cross-entropy of its sigmoid. `multi_label` gives each label a sigmoid. `auto` goes by [the column's name and values](rows.md#labels).");
  key.fixed("objective.language", objective.language, text(),
      "For `transcribe` with a multilingual model: the code of the transcripts' language.");
  key.free("objective.similarity_scale", objective.similarity_scale, positive(),
      "For `contrastive`: the logits are this times the cosines.");
  key.free("objective.label_smoothing", objective.label_smoothing, under_one(),
      "The share of each target spread over all tokens, as in PyTorch. Training loss only.");
  key.free("objective.z_loss", objective.z_loss, not_negative(),
      "The weight of (log Z)^2, where Z is the softmax's denominator. Training loss only.");
}

void add_optimizer_keys(KeyList& key, OptimizerConfig& c, ScheduleConfig& schedule, TrainConfig& train) {
  key.fixed("optimizer.name", c.name, choice<OptimizerKind>({"adam", "adamw", "muon", "sgd"}),
      "`muon` takes the blocks' matrices, and leaves the rest to AdamW.");
  key.free("optimizer.lr", c.lr, not_negative(), "The peak learning rate.");
  key.free("optimizer.matrix_lr", c.matrix_lr, not_negative(),
      "The learning rate of the blocks' matrices. Unset: `lr`. Muon wants about 0.02.");
  key.free("optimizer.embedding_lr", c.embedding_lr, not_negative(),
      "The learning rate of the token and position embeddings, and so of a tied head. Unset: `lr`.");
  key.free("optimizer.head_lr", c.head_lr, not_negative(), "The learning rate of the head's own matrices. Unset: `lr`.");
  key.free("optimizer.betas", c.betas, pair_of(under_one()), "The decay of Adam's two moments.");
  key.free("optimizer.eps", c.eps, number(1e-30, 1), "Added to Adam's denominator.");
  key.free("optimizer.momentum", c.momentum, under_one(), "For `sgd` and `muon`.");
  key.free("optimizer.weight_decay", c.weight_decay, not_negative(),
      "On matrices and tables only. Decoupled in `adamw` and `muon`; an L2 term in `adam` and `sgd`.");
  key.free("optimizer.clip_norm", c.clip_norm, not_negative(),
      "The largest global gradient norm; 0 turns clipping off.");
  key.free("optimizer.qk_clip", train.qk_clip, not_negative(),
      "[QK-clip](families.md#norms-scales-gates-and-caps): after each update, shrink the query and key weights of any head whose largest score was above this. Kimi K2 has 100; 0 is off.");
  key.free("schedule.warmup_steps", schedule.warmup_steps, count(0),
      "Update t, counted from 1, uses `lr` t / `warmup_steps`.");
  key.keys.back().read = [&train, read = key.keys.back().read](const RawValue& raw) { read(raw), train.warmup_limit = 1; };
  key.free("schedule.warmup_limit", train.warmup_limit, number(0, 1),
      "Below 1, the largest share of the run that the warm-up may take. Setting `warmup_steps` after it lifts the limit.");
  key.free("schedule.decay", schedule.decay, choice<Decay>({"constant", "cosine", "linear", "inverse_sqrt", "wsd", "ramp"}),
      "The learning rate after the warm-up. `wsd` stays flat, then falls linearly. `ramp` rises, to find [the largest stable rate](lab.md#the-ramp).");
  key.free("schedule.final_lr_fraction", schedule.final_lr_fraction, number(0, 1),
      "The share of the peak learning rate that `cosine`, `linear` and `wsd` end at.");
  key.free("schedule.decay_fraction", schedule.decay_fraction, number(0, 1),
      "The share of the run over which `wsd` falls.");
  key.free("schedule.ramp_factor", schedule.ramp_factor, number(1, 1e12, Ends::kOpenBelow),
      "A `ramp` rises geometrically from `lr` to this many times `lr`.");
}

void add_train_keys(KeyList& key, TrainConfig& c) {
  key.free("train.steps", c.steps, count(), "Updates in the run.");
  key.keys.back().read = [&c, read = key.keys.back().read](const RawValue& raw) { read(raw), c.epochs.reset(), c.minutes.reset(), c.revisions.clear(); };
  key.free("train.epochs", c.epochs, number(0, 1e6, Ends::kOpenBelow),
      "Passes over the data, without replacement, in place of `steps`.");
  key.keys.back().read = [&c, read = key.keys.back().read](const RawValue& raw) { read(raw); if (c.epochs) c.minutes.reset(), c.revisions.clear(); };
  key.free("train.minutes", c.minutes, number(0, 1e6, Ends::kOpenBelow),
      "A [time budget](pretraining.md#how-the-sizes-are-chosen) for the whole command, in place of `steps` or `epochs`. Whichever of the three is set last wins. The run chooses the sizes that you leave open.");
  key.keys.back().read = [&c, read = key.keys.back().read](const RawValue& raw) { read(raw); if (c.minutes) c.epochs.reset(), c.revisions.clear(); };
  key.free("train.revisions", c.revisions, list(count(), 0),
      "Written by a run that changed its `steps` to end on time, while the learning rate was falling. Each pair is the step before a change, and the `steps` until then. Setting any of the three keys above clears it.");
  key.keys.back().read = [&c, read = key.keys.back().read](const RawValue& raw) { read(raw); if (c.revisions.size() % 2 != 0) refuse("expected pairs of numbers"); };
  key.free("train.patience", c.patience, count(0), "Stop after this many evaluations without a gain; 0 never does.");
  key.free("train.stop_on_failure", c.stop_on_failure, boolean(),
      "Abandon a run that has [clearly failed](lab.md#stopping-failed-runs). Every step is then logged. Unset: only in a `ramp`. With `false`, an objective such as `grpo` cannot stop the run either.");
  key.free("train.batch_size", c.batch_size, integer(1, 1 << 20), "Sequences in each update.");
  key.free("train.micro_batch_size", c.micro_batch_size, integer(1, 1 << 20),
      "Sequences in memory at once. Unset: the whole batch.");
  key.free("train.micro_batch_tokens", c.micro_batch_tokens, integer(1, 1 << 30),
      "Also cut a batch so that each part has at most this many tokens, with its padding. A longer row goes alone.");
  key.free("train.recompute", c.recompute, boolean(),
      "Activation checkpointing: far less memory for about a third more time.");
  key.fixed("train.freeze", c.freeze, list(text(), 0),
      "Parameters that stay as they are: names, modules such as `decoder.blocks.0`, or patterns with `*`, `?` and `[0-3]`; see [runs](runs.md#freezing).");
  key.free("train.fit_head_below", c.fit_head_below, count(0),
      "With fewer training rows than this, a new head on `init_from` [starts from a fit](fine-tuning.md#few-rows) to the frozen model.");
  key.free("train.keep_mean_pooling", c.keep_mean_pooling, boolean(),
      "With any number of rows, a BERT classifier from an embedder that takes the mean of its tokens [gains a block](fine-tuning.md#many-rows) that starts by doing so.");
  key.free("train.eval_every", c.eval_every, count(0),
      "Steps between evaluations; 0 leaves only the last, which scores the whole split. With `epochs`, the default is once in each.");
  key.free("train.eval_at_start", c.eval_at_start, boolean(), "Also evaluate before the first step, and log that as step 0, which can then be the [best](runs.md#scores).");
  key.fixed("train.eval_windows", c.eval_windows, count(),
      "How many fixed windows, or pairs, an evaluation during the run scores.");
  key.free("train.ranked_queries", c.ranked_queries, count(0),
      "For how many queries a reranker [ranks all the passages](fine-tuning.md#ranking-all-the-passages), in the summary or in `eval`; 0 for none. Unset: as many as take a moderate time.");
  key.free("train.sample_prompts", c.sample_prompts, list(text(), 0),
      "Prompts that the model continues, or answers, at each evaluation; see [samples](runs.md#samples). Unset: a model of running text writes from an empty prompt, where that costs little.");
  key.free("train.sample_tokens", c.sample_tokens, integer(0, 100'000),
      "The most tokens in each sample; 0 turns samples off. Unset: 64, or `model.context` if that is less.");
  key.free("train.checkpoint_every", c.checkpoint_every, count(0),
      "Steps between saves; 0 saves only when the run stops. Unset: at each evaluation, and with `epochs` or `eval_every: 0` also every 250 steps.");
  key.free("train.keep_every", c.keep_every, count(0),
      "Also keep the weights of step 0 and of every so many steps, as `step-N.ckpt`; 0 keeps none.");
  key.free("train.log_every", c.log_every, count(), "Steps between lines of `metrics.jsonl`.");
  key.free("train.precision", c.precision, choice<PrecisionChoice>({"auto", "f32", "bf16", "int16"}),
      "The type of matrix operands. `auto` is bf16 on a GPU or where the processor has instructions for it, and otherwise int16 where it has AVX2; commands that write text take it as f32.");
  key.free("train.threads", c.threads, integer(0, 1024),
      "0 uses the physical cores that the affinity mask and a container's quota allow.");
  key.free("train.device", c.device, choice<Device>({"cpu", "cuda"}), "Where the kernels run. `cuda` is [experimental](gpu.md).");
}

void add_lora_keys(KeyList& key, LoraConfig& c) {
  key.fixed("lora.rank", c.rank, integer(0, 4096),
      "The rank of the adapters, which train while all else but a new head is frozen; see [fine-tuning](fine-tuning.md#lora). 0 for none.");
  key.fixed("lora.alpha", c.alpha, positive(), "An adapter's output is multiplied by `alpha / rank`. Unset: twice the rank.");
  key.fixed("lora.targets", c.targets, list(text()),
      "The linear layers that get one: any part of their names, such as `qkv`, `ffn` or `blocks.3`, with patterns as in `train.freeze`.");
}

void add_few_rows_keys(KeyList& key, FewRowsConfig& c) {
  key.free("few_rows.below", c.below, count(0),
      "The keys below apply to a run that fits its head to [fewer training rows than this](fine-tuning.md#few-rows).");
  const auto in_place_of = [&](const std::string& usual, const char* name, std::optional<double>& field, const Codec<double>& codec) {
    auto& read = std::ranges::find(key.keys, usual, &Key::name)->read;
    read = [&field, before = read](const RawValue& raw) { before(raw), field.reset(); };
    key.free(name, field, codec, fmt::format("Takes the place of `{}`, unless that is set after it, as on the command line.", usual).c_str());
  };
  in_place_of("optimizer.lr", "few_rows.lr", c.lr, not_negative());
  in_place_of("optimizer.head_lr", "few_rows.head_lr", c.head_lr, not_negative());
  in_place_of("objective.label_smoothing", "few_rows.label_smoothing", c.label_smoothing, under_one());
}
// clang-format on

std::string section_of(const Key& key) {
  const size_t dot = key.name.find('.');
  return dot == std::string::npos ? "" : key.name.substr(0, dot);
}

}  // namespace

std::vector<Key> built_in_keys_of(Config& config) {
  KeyList key;
  key.fixed("seed", config.seed, integer(0, INT64_MAX),
            "Decides the initial weights, the batches and dropout.");
  key.fixed(
      "init_from", config.init_from, list(path(), 0, 1),
      "A model to fine-tune. The architecture, weights and tokenizer come from it; "
      "`model.dropout`, a `model.block` of your own and a shorter `model.context` still apply.");
  key.free("init_ignore", config.init_ignore, list(text(), 0),
           "Keys or tensors of a published model that an [import](import.md) does not "
           "know, and that you vouch for as harmless.");
  add_model_keys(key, config.model);
  add_data_keys(key, config.data, config.objective);
  add_lora_keys(key, config.lora);
  add_optimizer_keys(key, config.optimizer, config.schedule, config.train);
  add_train_keys(key, config.train);
  add_few_rows_keys(key, config.few_rows);
  key.free("diagnostics.every", config.diagnostics.every, count(0),
           "Steps between measurements of each layer; see [the lab](lab.md#diagnostics). 0 turns "
           "them off.");
  key.free("diagnostics.sharpness", config.diagnostics.sharpness, boolean(),
           "At those steps, also measure the largest eigenvalue of the loss's Hessian; see "
           "[sharpness](lab.md#sharpness). Each time takes as long as up to 120 steps.");
  return std::move(key.keys);
}

// A block's or an objective's own keys end their section.
std::vector<Key> keys_of(Config& config) {
  std::vector<Key> keys = built_in_keys_of(config);
  for (const Key& own : own_keys_of(config)) {
    const auto last = std::find_if(keys.rbegin(), keys.rend(), [&](const Key& key) {
      return section_of(key) == section_of(own);
    });
    keys.insert(last.base(), own);
  }
  return keys;
}

std::vector<Key> all_keys() {
  Config unused;
  std::vector<Key> keys = built_in_keys_of(unused);
  std::ranges::move(registered_keys(), std::back_inserter(keys));
  for (Key& key : keys) key.read = nullptr, key.write = nullptr;
  return keys;
}

void apply_setting(const Setting& setting, const Key& key, Config& config) {
  try {
    if (setting.value.elements.size() > setting.value.items.size())
      refuse("a list here holds plain values only");
    key.read(setting.value);
  } catch (const InputError& error) {
    refuse("{}: {}: {}", setting.origin, setting.key, error.what());
  }
  config.origins[setting.key] = setting.origin;
}

std::string value_of(const Config& config, const std::string& key) {
  Config copy = config;
  for (const Key& candidate : keys_of(copy)) {
    if (candidate.name == key) return candidate.write();
  }
  return "null";
}

std::vector<Difference> differences(const Config& before, const Config& after) {
  std::array copies = {before, after};
  std::vector<Difference> all;
  for (const Key& key : keys_of(copies[0]))
    all.push_back({key.name, key.write(), "null", key.fixed});
  for (const Key& key : keys_of(copies[1])) {
    auto entry = std::ranges::find(all, key.name, &Difference::key);
    if (entry == all.end()) entry = all.insert(entry, {key.name, "null", "", key.fixed});
    entry->after = key.write();
  }
  std::erase_if(all, [](const Difference& entry) { return entry.before == entry.after; });
  return all;
}

std::string to_yaml(const Config& config) {
  Config copy = config;
  std::string yaml;
  std::string section;
  for (const Key& key : keys_of(copy)) {
    if (section_of(key) != section) yaml += (section = section_of(key)) + ":\n";
    yaml += fmt::format("{}{}: {}\n", section.empty() ? "" : "  ",
                        key.name.substr(key.name.find('.') + 1), key.write());
  }
  constexpr int64_t kRoomForComments = 4096;
  if (std::ssize(yaml) > kLargestConfigFile - kRoomForComments) {
    refuse("this config takes over {} MiB to write down. Name folders in place of so many files",
           kLargestConfigFile >> 20);
  }
  return yaml;
}

std::string config_reference() {
  std::string page =
      "# Config reference\n\n"
      "`tapeformer keys` prints this page from the program's own table.\n\n"
      "A config is a YAML file. `extends: other.yaml` inherits from another, and `key.path=value`\n"
      "on the command line overrides both. Paths in a file start from that file; paths on the\n"
      "command line start from the working folder, and are taken as typed, with no YAML quoting.\n"
      "Anchors and merge keys (`<<: *name`) work. `null` leaves a key unset. A resumed run\n"
      "refuses a change to a key marked *, and applies and reports any other.\n";
  Config defaults;
  std::optional<std::string> section;
  for (const Key& key : keys_of(defaults)) {
    if (section_of(key) != section) {
      section = section_of(key);
      page += fmt::format("\n## {}\n\n| Key | Default | Values | Meaning |\n|---|---|---|---|\n",
                          section->empty() ? "Top level" : *section);
    }
    page += fmt::format("| `{}`{} | `{}` | {} | {} |\n", key.name, key.fixed ? " \\*" : "",
                        key.write(), key.accepts, key.meaning);
  }
  return page;
}

}  // namespace tapeformer
