// Reads the 64-bit words that _words.py writes.
#include "program.h"

#include <bit>
#include <string>

namespace bitlathe::cpu {
namespace {

class Reader {
 public:
  explicit Reader(Words words) : words_(words) {}

  int64_t integer() {
    if (words_.empty()) throw std::invalid_argument("a decoder's description ends too soon");
    return std::exchange(words_, words_.subspan(1))[0];
  }

  double number() { return std::bit_cast<double>(integer()); }

  template <class T = std::byte>
  T* address() {
    return reinterpret_cast<T*>(integer());
  }

  template <class Read>
  auto list(Arena& arena, Read read) {
    const int64_t count = integer();
    const std::span items(arena.take<decltype(read())>(count), count);
    std::generate(items.begin(), items.end(), read);
    return items;
  }

 private:
  Words words_;
};

// Reads a program field by field, by their types.
class ProgramReader : Reader {
 public:
  ProgramReader(Words words, Program& program) : Reader(words), program_(program) {}

  // An absent field keeps its default.
  template <class T>
  void field(T& value) {
    if (integer()) read(value);
  }

 private:
  void read(int64_t& value) { value = static_cast<int64_t>(std::min(number(), 0x1p48)); }
  void read(float& value) { value = static_cast<float>(number()); }
  void read(Dtype& value) { value = Dtype(choice({"float32", "bfloat16", "float16"})); }
  void read(CacheType& value) { value = CacheType(choice({"float32", "float16", "int8"})); }
  void read(Scoring& value) { value = Scoring(choice({"softmax", "sigmoid"})); }

  void read(Activation& value) {
    value = Activation(choice({"silu", "gelu_tanh", "sigmoid", "identity"}));
  }

  void read(Tensor& tensor) {
    tensor = {{address(), nullptr, integer(), integer(), Dtype(integer())}, address<int32_t>()};
    program_.products += tensor.size();
    const int64_t bits = integer();
    if (!bits) return;
    const int64_t group = integer(), zero = integer(), block_groups = integer();
    std::vector<float> table(integer());
    for (float& value : table) read(value);
    // A mixture's experts are alike, and one layout for them all stays in the processor's caches.
    const auto facts =
        std::tuple(tensor.n, tensor.k, tensor.dtype, bits, group, zero, block_groups);
    if (facts != last_facts_ || table != last_table_) {
      program_.layouts.emplace_back(tensor.n, tensor.k, bits, group, tensor.dtype,
                                    Encoding{table, static_cast<int>(zero), block_groups});
      last_facts_ = facts;
      last_table_ = table;
    }
    tensor.layout = &program_.layouts.back();
  }

  template <class T>
  void read(std::optional<T>& value) {
    read(value.emplace());
  }

  template <class T>
  void read(std::vector<T>& items) {
    items.resize(integer());
    for (T& item : items) field(item);
  }

  template <class... Kinds>
  void read(std::variant<Kinds...>& value) {
    const std::variant<Kinds...> kinds[] = {Kinds{}...};
    value = kinds[choice({Kinds::kName...})];
    std::visit([&](auto& it) { read_fields(it); }, value);
  }

  template <class T>
    requires requires { T::kName; }
  void read(T& value) {
    choice({T::kName});
    read_fields(value);
  }

  template <class T>
  void read_fields(T& value) {
    if (std::cmp_not_equal(integer(), std::tuple_size_v<decltype(value.fields())>)) {
      throw std::invalid_argument("the decoder has other fields for " + std::string(T::kName));
    }
    std::apply([&](auto&... each) { (field(each), ...); }, value.fields());
  }

  // The place of the next name among these.
  int choice(std::initializer_list<std::string_view> names) {
    std::string name(integer(), ' ');
    for (char& letter : name) letter = static_cast<char>(integer());
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) throw std::invalid_argument("the decoder does not know " + name);
    return static_cast<int>(found - names.begin());
  }

  Program& program_;
  std::tuple<int64_t, int64_t, Dtype, int64_t, int64_t, int64_t, int64_t> last_facts_;
  std::vector<float> last_table_;
};

}  // namespace

Program::Program(Words words) { ProgramReader(words, *this).field(*this); }

// Braces evaluate from left to right, so a struct is read by listing its fields.
Step::Step(Words words, Arena& arena) {
  Reader in(words);
  x = in.address();
  out = in.address();
  logits = in.address();
  vocabulary = in.integer();
  const auto pages = [&] { return in.list(arena, [&] { return in.address(); }); };
  const auto rotation = [&] {
    return Rotation{
        {in.address(), Dtype(in.integer())}, in.integer(), static_cast<float>(in.number())};
  };
  sequences = in.list(arena, [&] {
    const Sequence sequence{
        rows,
        in.integer(),
        in.integer(),
        in.integer(),
        in.integer(),
        in.address<uint8_t>(),
        in.list(arena, pages),
        in.list(arena, rotation),
        {in.address(), in.address(), in.address(), in.integer(), in.address(), in.integer()}};
    rows += sequence.tokens;
    return sequence;
  });
  positions = in.list(arena, [&] { return in.integer(); });
  token_ids = in.list(arena, [&] { return in.integer(); });
}

}  // namespace bitlathe::cpu
