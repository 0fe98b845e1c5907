// For the kernels that are compiled for one format of weight.
#pragma once

#include "layout.cuh"
#include "settings.h"

DEVICE Format format() { return {kBits, kScaleType, kGroup, kZero, kBlockGroups, kTable}; }
