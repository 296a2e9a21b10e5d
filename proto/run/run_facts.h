// Merged into run.h.
#include "proto/run/run.h"
