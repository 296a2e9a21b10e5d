#ifndef NANHOUND_TESTS_KERNELS_REFERENCE_H_
#define NANHOUND_TESTS_KERNELS_REFERENCE_H_

#include <cstdint>
#include <ostream>
#include <vector>

#include "kernels/scanner.h"

// A slow census from the formats' definitions. It shares no code with the scan.
namespace nanhound {

inline constexpr Format kAllFormats[] = {
    Format::kFloat16,    Format::kBFloat16,       Format::kFloat32,
    Format::kFloat64,    Format::kFloat8E4M3FN,   Format::kFloat8E4M3FNUZ,
    Format::kFloat8E5M2, Format::kFloat8E5M2FNUZ, Format::kFloat8E8M0FNU};

int WidthOf(Format format);  // In bytes.
double ValueAt(const char* element, Format format);

// The offset of every element, row-major.
std::vector<int64_t> Offsets(const Dims& dims);

Census ReferenceCensus(const char* data, Format format, const Dims& dims);

void PrintTo(const Census& census, std::ostream* out);

}  // namespace nanhound

#endif  // NANHOUND_TESTS_KERNELS_REFERENCE_H_
