// What TVM's runtime needs of the headers that its wheel leaves out. WebAssembly is little-endian,
// as the serialized form is: a number is its bytes, and a container a uint64 count and its items.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/endian.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <vector>

namespace tvm::support {

// TVM specializes it for its own classes.
template <typename T, typename = void>
struct Serializer;

class Stream {
 public:
  virtual ~Stream() = default;
  virtual size_t Read(void *data, size_t size) = 0;
  virtual size_t Write(const void *data, size_t size) = 0;

  template <typename T>
  bool Read(T *value) {
    return Serializer<T>::Read(this, value);
  }
  template <typename T>
  void Write(const T &value) {
    Serializer<T>::Write(this, value);
  }
  template <typename T>
  bool ReadArray(T *items, size_t count) {
    return std::all_of(items, items + count, [this](T &item) { return Read(&item); });
  }
  template <typename T>
  void WriteArray(const T *items, size_t count) {
    std::for_each(items, items + count, [this](const T &item) { Write(item); });
  }
};

template <typename T, typename... Others>
constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);

template <typename T>
struct Serializer<T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                                      kIsOneOf<T, DLDataType, DLDevice>>> {
  static bool Read(Stream *in, T *value) { return in->Read(value, sizeof(T)) == sizeof(T); }
  static void Write(Stream *out, const T &value) { out->Write(&value, sizeof(T)); }
};

template <typename First, typename Second>
struct Serializer<std::pair<First, Second>> {
  using Pair = std::pair<First, Second>;
  static bool Read(Stream *in, Pair *pair) {
    return in->Read(&pair->first) && in->Read(&pair->second);
  }
  static void Write(Stream *out, const Pair &pair) {
    out->Write(pair.first);
    out->Write(pair.second);
  }
};

template <typename Container, typename Item>
struct Counted {
  static bool Read(Stream *in, Container *container) {
    uint64_t count = 0;
    if (!in->Read(&count)) return false;
    std::vector<Item> items(count);
    if (!in->ReadArray(items.data(), items.size())) return false;
    if constexpr (std::is_same_v<Item, char>) {
      *container = Container(items.data(), items.size());
    } else {
      *container = Container(items.begin(), items.end());
    }
    return true;
  }
  static void Write(Stream *out, const Container &container) {
    out->Write<uint64_t>(container.size());
    if constexpr (std::is_same_v<Item, char>) {
      out->Write(container.data(), container.size());
    } else {
      for (const auto &item : container) out->Write<Item>(item);
    }
  }
};

template <typename T>
struct Serializer<T, std::enable_if_t<kIsOneOf<T, std::string, ffi::String, ffi::Bytes>>>
    : Counted<T, char> {};
template <typename T>
struct Serializer<std::vector<T>> : Counted<std::vector<T>, T> {};
template <typename T>
struct Serializer<ffi::Array<T>> : Counted<ffi::Array<T>, T> {};
template <typename K, typename V>
struct Serializer<std::unordered_map<K, V>> : Counted<std::unordered_map<K, V>, std::pair<K, V>> {};
template <typename K, typename V>
struct Serializer<ffi::Map<K, V>> : Counted<ffi::Map<K, V>, std::pair<K, V>> {};

class BytesInStream : public Stream {
 public:
  template <typename Bytes>
  explicit BytesInStream(const Bytes &bytes) : rest_(bytes.data(), bytes.size()) {}
  using Stream::Read;
  size_t Read(void *data, size_t size) override {
    size = rest_.copy(static_cast<char *>(data), size);
    rest_.remove_prefix(size);
    return size;
  }
  size_t Write(const void *, size_t) override { return 0; }

 private:
  std::string_view rest_;
};

class BytesOutStream : public Stream {
 public:
  explicit BytesOutStream(std::string *bytes) : bytes_(bytes) {}
  using Stream::Write;
  size_t Read(void *, size_t) override { return 0; }
  size_t Write(const void *data, size_t size) override {
    bytes_->append(static_cast<const char *>(data), size);
    return size;
  }

 private:
  std::string *bytes_;
};

// Only for tensors inside JSON, which no compiled model has.
struct Base64InStream : BytesInStream {
  explicit Base64InStream(Stream *) : BytesInStream(std::string_view()) {}
  void InitPosition() { TVM_FFI_THROW(RuntimeError) << "this runtime has no base64"; }
};

struct Base64OutStream : BytesInStream {
  explicit Base64OutStream(Stream *) : BytesInStream(std::string_view()) {}
  void Finish() { TVM_FFI_THROW(RuntimeError) << "this runtime has no base64"; }
};

// A mark for NVIDIA's profiler.
struct NVTXScopedRange {
  explicit NVTXScopedRange(const std::string &) {}
};

}  // namespace tvm::support
