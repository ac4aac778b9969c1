// A JSON parser for model headers. The C library must have no third-party dependencies.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace nextloc {

// On a type mismatch, an accessor throws an error that names the value's key.
class Json {
 public:
  // `name` is the root value's key in error messages.
  static Json parse(std::string_view text, const char* name);

  const std::string& get_key() const { return key_; }
  bool is_null() const { return type_ == kNull; }
  bool get_boolean() const;
  int64_t get_integer(int64_t min_value, int64_t max_value) const;
  double get_number() const;
  const std::string& get_string() const;
  const std::vector<Json>& get_elements() const;  // of an array
  const std::vector<Json>& get_members() const;   // of an object
  const Json* find(std::string_view key) const;   // null if the object has no such key
  const Json& operator[](std::string_view key) const;

 private:
  class Parser;
  enum Type { kNull, kBoolean, kInteger, kNumber, kString, kArray, kObject };

  void check_type(Type expected) const;

  Type type_ = kNull;
  double number_ = 0;
  std::string key_, string_;
  std::vector<Json> children_;
};

}  // namespace nextloc
