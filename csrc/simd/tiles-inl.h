// The sizes that the float and the integer matrix products share.

// A tile and its operands must fit the registers: 6 x 4 vectors fit in 32, and 6 x 2 in 16.
#if FASTDT_LANES == 16 || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kSparseVectors = 8;  // enough independent sums to hide the latency of one row
// The sums of this many rows of a whole sparse panel fit in the registers.
constexpr int kWholePanelRows = kTileRows * kTileVectors / kSparseVectors;
constexpr int kLineFloats = 16;
// With no more rows than this, a product is bound by memory and not by arithmetic.
constexpr int kFewRows = 3;
// Such a product prefetches this many floats ahead.
constexpr int kStreamAhead = 1024;
