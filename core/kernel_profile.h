#pragma once

#include <map>
#include <string>

#include "core/kernels.h"

namespace tapeformer {

// Times every kernel call during its lifetime, by standing in for the device's table. A kernel that
// another one calls counts as part of that one. There may be only one profile at a time.
class KernelProfile {
 public:
  struct Entry {
    double seconds = 0, flops = 0;
    int64_t calls = 0;
  };

  KernelProfile();
  ~KernelProfile();
  KernelProfile(const KernelProfile&) = delete;
  KernelProfile& operator=(const KernelProfile&) = delete;

  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  Kernels inner_;
  std::map<std::string, Entry> entries_;
  bool in_call_ = false;
};

// In its scope, a profile lists all kernels under one heading, such as "muon".
class ProfileHeading {
 public:
  explicit ProfileHeading(const char* heading);
  ~ProfileHeading();
  ProfileHeading(const ProfileHeading&) = delete;
  ProfileHeading& operator=(const ProfileHeading&) = delete;

 private:
  const char* outer_;
};

}  // namespace tapeformer
