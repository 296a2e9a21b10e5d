// Merged into file.h.
#include "proto/base/file.h"
