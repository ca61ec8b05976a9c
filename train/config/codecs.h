#pragma once

// Codecs that are made from others.

#include <fmt/ranges.h>

#include <optional>

#include "core/check.h"
#include "train/config/config_value.h"

namespace tapeformer {

// The names go in the order of the enum.
template <typename Enum>
Codec<Enum> choice(const std::vector<std::string>& names) {
  const Codec<int> index = choice_index(names);
  return {index.accepts, [=](const RawValue& raw) { return static_cast<Enum>(index.read(raw)); },
          [=](const Enum& value) { return index.write(static_cast<int>(value)); }};
}

inline Codec<std::string> name_among(const std::vector<std::string>& names) {
  const Codec<int> index = choice_index(names);
  return {index.accepts, [=](const RawValue& raw) { return names[index.read(raw)]; },
          [](const std::string& name) { return name; }};
}

template <typename T>
Codec<std::optional<T>> unless_null(const Codec<T>& inner) {
  return {inner.accepts,
          [=](const RawValue& raw) {
            return raw.is_null() ? std::nullopt : std::optional<T>(inner.read(raw));
          },
          [=](const std::optional<T>& value) { return value ? inner.write(*value) : "null"; },
          inner.is_text};
}

// A list of `least` to `most` values. One alone needs no brackets.
template <typename T>
Codec<std::vector<T>> list(const Codec<T>& inner, size_t least = 1, size_t most = SIZE_MAX) {
  std::string accepts = inner.accepts + (most == 1 ? "" : ", or a list of them");
  if (least == most) accepts = fmt::format("a list of {}, each {}", least, inner.accepts);
  return {accepts,
          [=](const RawValue& raw) {
            if (raw.items.size() < least || raw.items.size() > most) {
              refuse("expected {}, but found {} value(s)", accepts, raw.items.size());
            }
            std::vector<T> values;
            values.reserve(raw.items.size());
            for (const std::string& item : raw.items) {
              values.push_back(inner.read({{item}, false, raw.folder}));
            }
            return values;
          },
          [=](const std::vector<T>& values) -> std::string {
            std::vector<std::string> items;
            items.reserve(values.size());
            for (const T& value : values) items.push_back(inner.write(value));
            if (items.size() > 1) return fmt::format("[{}]", fmt::join(items, ", "));
            return items.empty() ? "null" : items[0];
          },
          inner.is_text};
}

}  // namespace tapeformer
