#pragma once

#include <nlohmann/json.hpp>

#include "core/check.h"

namespace tapeformer {

// For what people read: keys stay in the order that they were written.
using OrderedJson = nlohmann::ordered_json;
// For large documents, where that order would make look-ups slow.
using Json = nlohmann::json;

// Throws an InputError that starts with `name` if the text is not JSON, or nests too deep.
Json parse_json(std::string_view text, const std::string& name);
// The same with the keys in their order. An object may then have `kMostFields` of them.
constexpr size_t kMostFields = 10'000;
OrderedJson parse_ordered_json(std::string_view text, const std::string& name);

// The member `key`, or null if `object` has none.
const Json& member(const Json& object, std::string_view key);
const OrderedJson& member(const OrderedJson& object, std::string_view key);

// A command's result: one line of JSON, or else a line for each value under its dotted name.
std::string format_result(const OrderedJson& result, bool as_json);

}  // namespace tapeformer
