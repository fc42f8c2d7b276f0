// Several blocks may share a token's keys. Each leaves a part for each head, and `merge_splits` joins them.
#pragma once
#include "tiles.cuh"

// A part's sums, its maximum in base 2, and its total weight.
constexpr int PART = HEAD + 2;

// Whole chunks, so that a short context leaves the later splits with nothing.
INLINE int keys_per_split(int keys, int splits) { return ((keys + CHUNK - 1) / CHUNK + splits - 1) / splits * CHUNK; }
