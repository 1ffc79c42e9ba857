// PTX text as a stream of words and punctuation.
#pragma once

#include <cctype>
#include <cstring>

#include "program.h"

namespace ptx {

class Tokens {
 public:
  explicit Tokens(const std::string& text) {
    for (size_t at = 0; at < text.size();) {
      const size_t start = at;
      if (std::isspace(u8(text[at])) || !text[at]) {
        ++at;
      } else if (text.compare(at, 2, "//") == 0) {
        while (at < text.size() && text[at] && text[at] != '\n') ++at;
      } else {
        at = end_of_token(text, at);
        tokens_.push_back(text.substr(start, at - start));
      }
    }
  }

  bool at_end() const { return next_ == tokens_.size(); }

  const std::string& peek(size_t ahead = 0) const {
    if (next_ + ahead >= tokens_.size()) throw Lacking{"PTX that ends in the middle of a statement"};
    return tokens_[next_ + ahead];
  }

  std::string take() {
    const std::string& token = peek();
    ++next_;
    return token;
  }

  bool accept(const char* token) {
    const bool found = peek() == token;
    next_ += found;
    return found;
  }

  void expect(const char* token) {
    if (!accept(token)) throw Lacking{"the PTX syntax '" + peek() + "' where '" + token + "' usually stands"};
  }

  // An integer, or the bits of a float, which PTX writes as 0f or 0d and hexadecimal digits.
  u64 number() {
    const bool negative = accept("-");
    const std::string token = take();
    const bool is_float = token.size() > 2 && token[0] == '0' && std::strchr("fFdD", token[1]);
    char* end;
    const u64 value = std::strtoull(token.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
    if (*end && std::strcmp(end, "U")) throw Lacking{"the PTX number " + token};
    return negative ? -value : value;
  }

 private:
  static bool in_word(char c) { return c && (std::isalnum(u8(c)) || std::strchr("_$%.", c)); }

  static size_t end_of_token(const std::string& text, size_t at) {
    if (text[at] == '"') return std::min(text.find('"', at + 1), text.size() - 1) + 1;
    if (!in_word(text[at])) return at + 1;
    // One colon ends a label, but two are part of a modifier such as shared::cta.
    while (in_word(text[at]) || text.compare(at, 2, "::") == 0) at += text[at] == ':' ? 2 : 1;
    return at;
  }

  std::vector<std::string> tokens_;
  size_t next_ = 0;
};

}  // namespace ptx
