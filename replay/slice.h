#include "proto/slice.h"
