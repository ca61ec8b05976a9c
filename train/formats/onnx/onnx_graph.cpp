#include "train/formats/onnx/onnx_graph.h"

#include <map>
#include <optional>
#include <set>

#include "core/check.h"
#include "onnx_model.pb.h"
#include "train/io/files.h"

namespace tapeformer {

struct OnnxGraph::State {
  struct Weights {
    onnx::Constant* constant;
    Tensor values;
    NumberFormat format;
  };

  // The name of an equal message that is already in the graph, or a new one, and whether it is new.
  std::pair<Value, bool> name_for(const std::string& kind,
                                  const google::protobuf::MessageLite& message) {
    const auto [entry, fresh] =
        names.emplace(kind + message.SerializeAsString(), fmt::format("{}_{}", kind, names.size()));
    return {entry->second, fresh};
  }

  Value constant(int64_t type, const Integers& dims, std::string_view bytes) {
    onnx::Constant message;
    message.set_data_type(static_cast<int32_t>(type));
    for (const int64_t size : dims) message.add_dims(size);
    message.set_raw_data(std::string(bytes));
    const auto [name, fresh] = name_for("constant", message);
    message.set_name(name);
    if (fresh) *model.mutable_graph()->add_initializer() = message;
    return name;
  }

  NumberFormat format;
  onnx::Model model;
  std::map<std::string, Value> names;
  std::set<Value> values;  // the inputs and the weights
  std::vector<Weights> weights;
};

namespace {

void describe_port(onnx::Port& port, const std::string& name, int64_t type,
                   const OnnxGraph::Axes& axes) {
  port.set_name(name);
  onnx::Port::TensorType& tensor = *port.mutable_type()->mutable_tensor();
  tensor.set_element_type(static_cast<int32_t>(type));
  for (const auto& size : axes) {
    onnx::Port::Axis& axis = *tensor.mutable_shape()->add_axis();
    if (size.index() == 0) axis.set_name(std::get<0>(size));
    if (size.index() == 1) axis.set_size(std::get<1>(size));
  }
}

}  // namespace

OnnxGraph::OnnxGraph(NumberFormat format) : state_(std::make_unique<State>()) {
  state_->format = format;
  state_->model.set_ir_version(8);
  state_->model.set_producer_name("tapeformer");
  state_->model.add_opset_import()->set_version(17);
  state_->model.mutable_graph()->set_name("transformer");
}

OnnxGraph::~OnnxGraph() = default;

OnnxGraph::Value OnnxGraph::input(const std::string& name, const Axes& axes, int64_t type) {
  if (state_->values.insert(name).second)
    describe_port(*state_->model.mutable_graph()->add_input(), name, type, axes);
  return name;
}

void OnnxGraph::output(const std::string& name, const Value& value, const Axes& axes) {
  onnx::Node& rename = *state_->model.mutable_graph()->add_node();
  rename.set_op_type("Identity");
  rename.add_input(value);
  rename.add_output(name);
  describe_port(*state_->model.mutable_graph()->add_output(), name, kFloat, axes);
}

void OnnxGraph::add_metadata(const std::string& key, const std::string& value) {
  onnx::Entry& entry = *state_->model.add_metadata_props();
  entry.set_key(key);
  entry.set_value(value);
}

OnnxGraph::Value OnnxGraph::weights(const std::string& name, const Tensor& values, bool exact) {
  constexpr std::array<int32_t, 3> kTypes = {1, 10, 16};  // as NumberFormat
  const NumberFormat format = exact ? NumberFormat::kF32 : state_->format;
  if (state_->values.insert(name).second) {
    onnx::Constant* constant = state_->model.mutable_graph()->add_initializer();
    constant->set_name(name);
    constant->set_data_type(kTypes.at(static_cast<size_t>(format)));
    for (const int64_t size : values.shape()) constant->add_dims(size);
    state_->weights.push_back({constant, values, format});
  }
  return format == NumberFormat::kF32 ? name : node("Cast", {name}, {{"to", kFloat}});
}

OnnxGraph::Value OnnxGraph::number(float value) {
  return state_->constant(kFloat, {}, bytes_of_number(value));
}

OnnxGraph::Value OnnxGraph::integer(int64_t value) {
  return state_->constant(kInt64, {}, bytes_of_number(value));
}

OnnxGraph::Value OnnxGraph::integers(const Integers& values) {
  return state_->constant(kInt64, {std::ssize(values)}, bytes_of(std::span(values)));
}

OnnxGraph::Value OnnxGraph::constant(const Tensor& values) {
  const Integers dims(values.shape().begin(), values.shape().end());
  if (values.dtype() != DType::kI32)
    return state_->constant(kFloat, dims, bytes_of(values.to(DType::kF32).floats()));
  const Integers wide(values.ints().begin(), values.ints().end());
  return state_->constant(kInt64, dims, bytes_of(std::span(wide)));
}

std::vector<OnnxGraph::Value> OnnxGraph::node_outputs(const std::string& op,
                                                      const std::vector<Value>& inputs,
                                                      const Attributes& attributes, int count) {
  constexpr std::array<int32_t, 4> kTypes = {2, 1, 7, 3};  // as the variant
  onnx::Node message;
  message.set_op_type(op);
  for (const Value& input : inputs) message.add_input(input);
  for (const auto& [key, value] : attributes) {
    onnx::Attribute& attribute = *message.add_attribute();
    attribute.set_name(key);
    attribute.set_type(kTypes.at(value.index()));
    if (value.index() == 0) attribute.set_i(std::get<0>(value));
    if (value.index() == 1) attribute.set_f(std::get<1>(value));
    if (value.index() == 2)
      attribute.mutable_ints()->Add(std::get<2>(value).begin(), std::get<2>(value).end());
    if (value.index() == 3) attribute.set_s(std::get<3>(value));
  }
  const auto [name, fresh] =
      state_->name_for(count == 1 ? op : fmt::format("{}x{}", op, count), message);
  std::vector<Value> outputs = {name};
  for (int i = 1; i < count; ++i) outputs.push_back(fmt::format("{}_{}", name, i));
  for (const Value& output : outputs) message.add_output(output);
  if (fresh) *state_->model.mutable_graph()->add_node() = message;
  return outputs;
}

void OnnxGraph::save(const std::filesystem::path& path) {
  constexpr int64_t kLargestMessage = INT32_MAX - (16 << 20);
  constexpr int64_t kPage = 4096;
  auto total = static_cast<int64_t>(state_->model.ByteSizeLong());
  for (const State::Weights& entry : state_->weights)
    total += encoded_size(entry.values.elements(), entry.format);
  std::optional<AtomicFile> side_file;
  if (total > kLargestMessage) side_file.emplace(path.string() + ".data");

  int64_t offset = 0;
  for (const State::Weights& entry : state_->weights) {
    std::string bytes = encode_numbers(entry.values, entry.format, entry.constant->name());
    if (!side_file) {
      entry.constant->set_raw_data(std::move(bytes));
      continue;
    }
    entry.constant->set_data_location(1);
    for (const auto& [key, value] : {std::pair("location", path.filename().string() + ".data"),
                                     {"offset", std::to_string(offset)},
                                     {"length", std::to_string(bytes.size())}}) {
      onnx::Entry& place = *entry.constant->add_external_data();
      place.set_key(key);
      place.set_value(value);
    }
    bytes.resize((bytes.size() + kPage - 1) / kPage * kPage);
    side_file->write(bytes);
    offset += std::ssize(bytes);
  }
  AtomicFile file(path);
  file.write(state_->model.SerializeAsString());
  if (side_file) side_file->commit();
  file.commit();
}

}  // namespace tapeformer
