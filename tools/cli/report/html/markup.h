#ifndef NANHOUND_TOOLS_CLI_REPORT_HTML_MARKUP_H_
#define NANHOUND_TOOLS_CLI_REPORT_HTML_MARKUP_H_

// The pieces of the HTML report. A parameter named `text` is escaped; one named
// `html` is taken as it is.

#include <string>

#include "absl/strings/string_view.h"

namespace nanhound {

// Printable, and inert both between tags and in a quoted attribute.
std::string Escape(absl::string_view text);

// <name class="classes">text</name>
std::string Tag(absl::string_view name, absl::string_view text,
                absl::string_view classes = "");

// <name class="classes">html</name>
std::string Around(absl::string_view name, absl::string_view html,
                   absl::string_view classes = "");

// A titled box; nothing if `html` is empty.
std::string Card(absl::string_view title_text, absl::string_view html);

// A whole page, with its style, which may load and run nothing.
std::string Page(absl::string_view title_text, absl::string_view html);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_HTML_MARKUP_H_
