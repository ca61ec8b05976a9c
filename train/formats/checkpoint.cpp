#include "train/formats/checkpoint.h"

#include <algorithm>
#include <cstring>

#include "checkpoint.pb.h"
#include "core/check.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/io/files.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

constexpr uint32_t kVersion = 2;
constexpr const char* kFrozenWeights = "frozen.weights";
constexpr std::string_view kFrozenMagic = "TAPEFROZ";
constexpr int64_t kChunkElements = 4 << 20;
constexpr int64_t kLargestRecord = 512 << 20;

// Each record is its length, its bytes, and the CRC-32 of both.
void write_record(AtomicFile& file, const std::string& bytes) {
  const std::string length = bytes_of_number(static_cast<uint32_t>(bytes.size()));
  file.write(length);
  file.write(bytes);
  file.write(bytes_of_number(checksum(bytes, checksum(length))));
}

// The file's version comes with its own checksum, so a flipped bit does not pass for a new format.
std::string preamble(uint32_t version) {
  const std::string bytes = std::string(kCheckpointMagic) + bytes_of_number(version);
  return bytes + bytes_of_number(checksum(bytes));
}

void write_chunks(AtomicFile& file, const Parameter& parameter, const Tensor& flat, size_t moment) {
  const Shape& shape = parameter.spec().shape;
  stored::Chunk chunk;
  chunk.set_name(parameter.spec().name);
  chunk.set_moment(moment);
  for (const int64_t size : shape) chunk.add_shape(size);
  for (int64_t first = 0; first < shape.elements(); first += kChunkElements) {
    const std::string_view data = bytes_of(flat.floats().subspan(
        parameter.offset() + first, std::min(kChunkElements, shape.elements() - first)));
    chunk.set_first_element(first);
    chunk.set_data(data.data(), data.size());
    write_record(file, chunk.SerializeAsString());
  }
}

using TensorMessages = google::protobuf::RepeatedPtrField<stored::RawTensor>;

void pack(const std::vector<RawTensor>& tensors, TensorMessages& messages) {
  for (const RawTensor& tensor : tensors) {
    stored::RawTensor& message = *messages.Add();
    message.set_name(tensor.name);
    message.set_dtype(tensor.dtype);
    message.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    message.set_data(std::string(tensor.bytes.view));
  }
}

std::vector<RawTensor> unpack(const TensorMessages& messages) {
  std::vector<RawTensor> tensors;
  for (const stored::RawTensor& message : messages) {
    const Shape shape(std::vector<int64_t>(message.shape().begin(), message.shape().end()));
    const auto bytes = std::make_shared<std::string>(message.data());
    tensors.push_back({message.name(), message.dtype(), shape, {bytes, *bytes}});
  }
  return tensors;
}

void pack(const ModelMetadata& metadata, stored::ModelMetadata& message) {
  for (const auto& [name, contents] : metadata.files) {
    stored::ModelMetadata::File& file = *message.add_files();
    file.set_name(name);
    file.set_contents(contents);
  }
  pack(metadata.unused_tensors, *message.mutable_unused_tensors());
  message.set_context(metadata.context);
  pack(metadata.later_positions, *message.mutable_later_positions());
}

// An export writes these files, so a name must be one that an import would have read.
ModelMetadata unpack(const stored::ModelMetadata& message) {
  ModelMetadata metadata{.context = message.context()};
  check(metadata.context >= 0 && metadata.context <= 1 << 24, "its context is out of range");
  for (const stored::ModelMetadata::File& file : message.files()) {
    const std::filesystem::path name = file.name();
    check(!name.empty() && std::ranges::count(model_files(), name.begin()->string()) > 0 &&
              std::count(name.begin(), name.end(), "..") == 0,
          "it lists the file {}", file.name());
    metadata.files[file.name()] = file.contents();
  }
  metadata.unused_tensors = unpack(message.unused_tensors());
  metadata.later_positions = unpack(message.later_positions());
  return metadata;
}

void add_relative_paths(Config config, const std::filesystem::path& file, stored::Header& message) {
  const std::filesystem::path folder = folder_holding(file);
  for_each_path(config, [&](const std::filesystem::path& path) {
    message.add_relative_paths(path.lexically_relative(folder).string());
  });
}

// The absolute path serves where the checkpoint has moved alone.
void follow_relative_paths(const stored::Header& message, const std::filesystem::path& file,
                           Config& config) {
  const std::filesystem::path folder = folder_holding(file);
  int next = 0;
  for_each_path(config, [&](std::filesystem::path& path) {
    if (next == message.relative_paths_size()) return;
    const std::filesystem::path moved =
        (folder / message.relative_paths(next++)).lexically_normal();
    std::error_code ignored;
    if (std::filesystem::exists(moved, ignored) || !std::filesystem::exists(path, ignored))
      path = moved;
  });
}

[[noreturn]] void report_damage(const std::string& name, const std::string& cause) {
  throw DamagedCheckpoint(fmt::format("{} is damaged or not a checkpoint: {}", name, cause));
}

stored::Header message_of(const CheckpointHeader& header) {
  stored::Header message;
  message.set_config_yaml(to_yaml(header.config));
  if (header.tokenizer) message.set_tokenizer_json(header.tokenizer->json());
  message.set_step(header.state.step);
  if (header.state.best_score) message.set_best_score(*header.state.best_score);
  message.set_data_fingerprint(header.state.data_fingerprint);
  message.set_evaluation_due(header.state.evaluation_due);
  message.set_training_context(header.config.trained_context.value_or(0));
  message.set_best_step(header.state.best_step);
  if (header.state.tokens) message.set_tokens(*header.state.tokens);
  if (header.state.frozen_checksum) message.set_frozen_checksum(*header.state.frozen_checksum);
  for (const uint32_t row : header.config.data.learnt_before) message.add_rows_learnt_before(row);
  for (const uint32_t row : header.config.data.learnt) message.add_rows_learnt(row);
  const ObjectiveConfig& objective = header.config.objective;
  const TaskKind* kind = find_task_kind(objective.kind.value_or(""));
  message.set_objective_base(objective.base.empty() && kind != nullptr ? kind->base
                                                                       : objective.base);
  if (objective.initial_checksum) message.set_initial_checksum(*objective.initial_checksum);
  for (const auto& [key, sum] : objective.model_checksums) {
    stored::Header::ModelChecksum& model = *message.add_model_checksums();
    model.set_key(key);
    model.set_checksum(sum);
  }
  message.set_steps_asking_to_stop(static_cast<uint32_t>(header.state.steps_asking_to_stop));
  message.set_stop_reason(header.state.stop_reason);
  message.set_draws_documents(!header.config.data.holds_out_end);
  message.set_format_1_tokens(header.config.data.format_1_tokens);
  for (const auto& [name, columns] : header.config.data.roles) {
    stored::Header::Role& role = *message.add_roles();
    role.set_name(name);
    for (const std::string& column : columns) role.add_columns(column);
  }
  for (const auto& [last_step, size] : header.state.earlier_batch_sizes) {
    stored::Header::BatchSize& earlier = *message.add_earlier_batch_sizes();
    earlier.set_last_step(last_step);
    earlier.set_size(size);
  }
  pack(header.metadata, *message.mutable_metadata());
  return message;
}

void pack(const SpikeHistory& history, stored::Header::SpikeHistory& message) {
  message.mutable_recent()->Add(history.recent.begin(), history.recent.end());
  message.set_steps(history.steps);
  message.set_spikes(history.spikes);
}

SpikeHistory unpack(const stored::Header::SpikeHistory& message, const std::string& name) {
  if (message.spikes() > message.steps() || message.steps() > INT64_MAX / 2)
    report_damage(name, "its count of spikes is out of range");
  return {{message.recent().begin(), message.recent().end()},
          static_cast<int64_t>(message.steps()),
          static_cast<int64_t>(message.spikes())};
}

CheckpointHeader header_of(const stored::Header& message, const std::string& name) {
  CheckpointHeader header;
  header.config = stored_config(message.config_yaml(), name);
  header.config.data.learnt_before.assign(message.rows_learnt_before().begin(),
                                          message.rows_learnt_before().end());
  header.config.data.learnt.assign(message.rows_learnt().begin(), message.rows_learnt().end());
  header.config.objective.base = message.objective_base();
  if (message.has_initial_checksum())
    header.config.objective.initial_checksum = message.initial_checksum();
  for (const stored::Header::ModelChecksum& model : message.model_checksums())
    header.config.objective.model_checksums[model.key()] = model.checksum();
  header.state.steps_asking_to_stop = message.steps_asking_to_stop();
  header.state.stop_reason = message.stop_reason();
  header.config.data.holds_out_end = !message.draws_documents();
  header.config.data.format_1_tokens = message.format_1_tokens();
  try {
    header.metadata = unpack(message.metadata());
  } catch (const Error& error) {
    report_damage(name, error.what());
  }
  if (!message.tokenizer_json().empty()) {
    const Tokenizer stored(message.tokenizer_json(), name, header.config.data.format_1_tokens);
    header.tokenizer = with_declared_roles(stored, header.metadata);
    if (header.tokenizer->size() != header.config.model.vocab_size) {
      report_damage(name, "its tokenizer does not fit its model");
    }
  }
  header.state.step = message.step();
  if (message.has_best_score()) header.state.best_score = message.best_score();
  header.state.data_fingerprint = message.data_fingerprint();
  header.state.initial_logits.assign(message.initial_logits().begin(),
                                     message.initial_logits().end());
  header.state.loss_spikes = unpack(message.loss_spikes(), name);
  header.state.gradient_spikes = unpack(message.gradient_spikes(), name);
  header.state.evaluation_due = message.evaluation_due();
  if (message.training_context() > 0)
    header.config.trained_context =
        std::min(message.training_context(), header.config.model.context);
  header.state.best_step = message.best_step();
  if (message.has_tokens()) header.state.tokens = message.tokens();
  if (message.has_frozen_checksum()) header.state.frozen_checksum = message.frozen_checksum();
  for (const stored::Header::Role& role : message.roles())
    header.config.data.roles[role.name()].assign(role.columns().begin(), role.columns().end());
  for (const stored::Header::BatchSize& earlier : message.earlier_batch_sizes()) {
    if (earlier.last_step() < 0 || earlier.last_step() > message.step() || earlier.size() < 1 ||
        earlier.size() > 1 << 20)
      report_damage(name, "an earlier batch size is out of range");
    header.state.earlier_batch_sizes[earlier.last_step()] = earlier.size();
  }
  return header;
}

// Nothing if the file is not a checkpoint that can be read.
std::optional<RunState> state_in(const std::filesystem::path& file) try {
  if (!CheckpointReader::recognises(file)) return std::nullopt;
  return CheckpointReader(file).header().state;
} catch (const DamagedCheckpoint&) {
  return std::nullopt;
}

}  // namespace

void check_storable(const ModelMetadata& metadata) {
  if (metadata.bytes() <= kLargestRecord / 2) return;
  refuse(
      "this model comes with {} MiB of files and of tensors that are not used here, and a "
      "checkpoint "
      "can keep {} MiB. Save it again without those tensors",
      metadata.bytes() >> 20, kLargestRecord >> 21);
}

std::string pack_header(const CheckpointHeader& header) {
  return message_of(header).SerializeAsString();
}

CheckpointHeader unpack_header(const std::string& bytes, const std::string& name) {
  stored::Header message;
  if (!message.ParseFromString(bytes)) report_damage(name, "its header cannot be read");
  return header_of(message, name);
}

void save_checkpoint(const std::filesystem::path& path, const CheckpointHeader& header,
                     const Parameters& parameters, const std::vector<Tensor>& moments,
                     const std::filesystem::path& keep_old_as) {
  check_storable(header.metadata);
  AtomicFile file(path);
  file.write(preamble(kVersion));
  stored::Header message = message_of(header);
  add_relative_paths(header.config, path, message);
  if (!moments.empty()) {
    message.mutable_initial_logits()->Add(header.state.initial_logits.begin(),
                                          header.state.initial_logits.end());
    pack(header.state.loss_spikes, *message.mutable_loss_spikes());
    pack(header.state.gradient_spikes, *message.mutable_gradient_spikes());
  }
  message.set_moments(moments.size());
  write_record(file, message.SerializeAsString());

  for (size_t moment = 0; moment <= moments.size(); ++moment) {
    const Tensor& flat = moment == 0 ? parameters.values() : moments[moment - 1];
    for (const Parameter& parameter : parameters.all()) {
      if (moment > 0 && parameter.frozen()) continue;
      if (parameter.frozen() && header.state.frozen_checksum) continue;
      write_chunks(file, parameter, flat, moment);
    }
  }
  file.commit(keep_old_as);
}

void check_free_for_a_model(const std::filesystem::path& path) {
  check_replaceable(path, CheckpointReader::recognises(path), "a checkpoint");
  const RunState state = state_in(path).value_or(RunState());
  const std::string name = path.filename();
  const bool has_a_runs_name = name == "best.ckpt" || name == "last.ckpt" ||
                               name == "previous.ckpt" || name == "start.ckpt" ||
                               name == kFrozenWeights || name.starts_with("step-");
  if (state.step > 0 || state.tokens ||
      (has_a_runs_name && std::filesystem::exists(folder_holding(path) / "metrics.jsonl"))) {
    refuse("{} belongs to a run, so it is left as it is. Save the model under another name",
           path.string());
  }
}

uint32_t save_frozen_weights(const std::filesystem::path& folder, const Parameters& parameters) {
  const std::filesystem::path path = folder / kFrozenWeights;
  check_replaceable(path, starts_with(path, kFrozenMagic), "frozen weights");
  uint32_t sum = 0;
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.frozen()) sum = checksum(bytes_of(parameter.var().value().floats()), sum);
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (state_in(entry).value_or(RunState()).frozen_checksum.value_or(sum) == sum) continue;
    refuse(
        "{} needs {}, and this run would replace that, since its base model has other weights. "
        "Choose another --out",
        entry.path().string(), path.string());
  }
  AtomicFile file(path);
  file.write(kFrozenMagic);
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.frozen()) write_chunks(file, parameter, parameters.values(), 0);
  }
  file.commit();
  return sum;
}

void CheckpointReader::open(const std::filesystem::path& path) {
  name_ = path.string();
  file_ = std::ifstream(path, std::ios::binary);
  if (!file_) refuse("cannot read {}: {}", name_, std::strerror(errno));
  size_ = static_cast<int64_t>(std::filesystem::file_size(path));
  position_ = 0;
}

CheckpointReader::CheckpointReader(const std::filesystem::path& path) {
  open(path);
  const std::string start = read_bytes(std::ssize(preamble(kVersion)));
  const uint32_t version = number_from_bytes<uint32_t>(start.substr(kCheckpointMagic.size()));
  if (start != preamble(version)) damaged("it does not start as a checkpoint does");
  if (version > kVersion) {
    refuse("{} has checkpoint format {}, and this program reads up to {}. Upgrade tapeformer",
           name_, version, kVersion);
  }
  stored::Header message;
  if (!message.ParseFromString(read_record()) || message.step() < 0) {
    damaged("its header cannot be read");
  }
  if (version == 1) message.set_format_1_tokens(true);
  header_ = header_of(message, name_);
  follow_relative_paths(message, path, header_.config);
  moments_ = message.moments();
  first_tensor_ = position_;
}

bool CheckpointReader::recognises(const std::filesystem::path& path) {
  return starts_with(path, kCheckpointMagic);
}

void CheckpointReader::read(Parameters& parameters, const std::vector<Tensor>& moments) {
  if (!moments.empty() && moments.size() != moments_) {
    refuse("{} lacks the optimizer's state, so training cannot resume from it. Use init_from",
           name_);
  }
  file_.seekg(position_ = first_tensor_);
  std::optional<CheckpointReader> frozen;
  if (header_.state.frozen_checksum) frozen = open_frozen_weights();
  if (moments_ > 2 || parameters.count() > (size_ + (frozen ? frozen->size_ : 0)) / 4)
    damaged("it is cut short");
  parameters.allocate();
  Filled filled;
  read_chunks(parameters, moments, filled);
  if (frozen && frozen->read_chunks(parameters, {}, filled) != header_.state.frozen_checksum)
    refuse("{} is from another run than {}", frozen->name_, name_);
  check_filled(parameters, !moments.empty(), filled);
}

CheckpointReader CheckpointReader::open_frozen_weights() const {
  const std::filesystem::path path = std::filesystem::path(name_).replace_filename(kFrozenWeights);
  if (!std::filesystem::exists(path)) {
    refuse(
        "{} holds only adapters, and needs {} beside it. Copy that from its run folder too, or "
        "export the model",
        name_, kFrozenWeights);
  }
  CheckpointReader frozen;
  frozen.header_ = header_;
  frozen.open(path);
  if (frozen.read_bytes(std::ssize(kFrozenMagic)) != kFrozenMagic)
    frozen.damaged("it does not start as it should");
  return frozen;
}

Shape CheckpointReader::stored_shape(const Parameter& parameter) const {
  const Shape& shape = parameter.spec().shape;
  return later_rows(parameter).empty() ? shape : shape.with(0, header_.config.model.context);
}

uint32_t CheckpointReader::read_chunks(const Parameters& parameters,
                                       const std::vector<Tensor>& moments, Filled& filled) {
  uint32_t sum = 0;
  stored::Chunk chunk;
  while (position_ < size_) {
    if (!chunk.ParseFromString(read_record())) damaged("a tensor cannot be read");
    const Parameter parameter = parameters.find(chunk.name());
    int64_t& done = filled[{chunk.name(), chunk.moment()}];
    const int64_t count = std::ssize(chunk.data()) / 4;
    if (!parameter || !std::ranges::equal(chunk.shape(), stored_shape(parameter)) ||
        chunk.first_element() != done || done + count > stored_shape(parameter).elements()) {
      damaged(fmt::format("its tensor {} does not fit the model", chunk.name()));
    }
    if (chunk.moment() == 0 || (chunk.moment() <= moments.size() && !parameter.frozen())) {
      const Tensor& flat = chunk.moment() == 0 ? parameters.values() : moments[chunk.moment() - 1];
      std::memcpy(flat.mutable_floats().data() + parameter.offset() + done, chunk.data().data(),
                  4 * count);
    }
    done += count;
    if (header_.state.frozen_checksum) sum = checksum(chunk.data(), sum);
  }
  return sum;
}

void CheckpointReader::check_filled(const Parameters& parameters, bool with_moments,
                                    Filled& filled) const {
  // Only a model that is frozen as the run was can tell which moments there must be.
  const size_t expected = !with_moments && !header_.config.train.freeze.empty() ? 0 : moments_;
  for (const Parameter& parameter : parameters.all()) {
    const std::string_view later = later_rows(parameter);
    later.copy(reinterpret_cast<char*>(
                   parameter.var().value().mutable_floats().last(later.size() / 4).data()),
               later.size());
    for (size_t moment = 0; moment <= (parameter.frozen() ? 0 : expected); ++moment) {
      if (filled[{parameter.spec().name, moment}] != stored_shape(parameter).elements()) {
        damaged(fmt::format("it is cut short, and lacks {}", parameter.spec().name));
      }
    }
  }
}

std::string_view CheckpointReader::later_rows(const Parameter& parameter) const {
  const Shape& shape = parameter.spec().shape;
  const int64_t later = header_.metadata.context - header_.config.model.context;
  for (const RawTensor& rows : header_.metadata.later_positions) {
    if (rows.name != parameter.spec().name || shape[0] != header_.metadata.context) continue;
    if (later <= 0 || std::ssize(rows.bytes.view) != 4 * shape.with(0, later).elements())
      damaged(fmt::format("the later rows of {} do not fit the model", rows.name));
    return rows.bytes.view;
  }
  return {};
}

std::string CheckpointReader::read_bytes(int64_t count) {
  if (count > size_ - position_ || count > kLargestRecord) damaged("it is cut short");
  std::string bytes(count, '\0');
  if (!file_.read(bytes.data(), count)) damaged(std::strerror(errno));
  position_ += count;
  return bytes;
}

std::string CheckpointReader::read_record() {
  const int64_t start = position_;
  const std::string length = read_bytes(4);
  std::string bytes = read_bytes(number_from_bytes<uint32_t>(length));
  if (number_from_bytes<uint32_t>(read_bytes(4)) != checksum(bytes, checksum(length))) {
    damaged(fmt::format("the record at byte {} fails its checksum", start));
  }
  return bytes;
}

void CheckpointReader::damaged(const std::string& cause) const { report_damage(name_, cause); }

}  // namespace tapeformer
