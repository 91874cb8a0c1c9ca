"""Every measured threshold by which an algorithm or a block is chosen. Those of a CPU are in `simd/cpu.py`."""

LINE = 16  # numbers that fill at least a cache line

# Products with weights
DEPTH_BLOCK = 512  # terms that are summed in registers
LEAST_ROWS = 64  # that a call should get, to repay reading the weights
FEW_ROWS = 16  # too few to repay packing the weights
FEW_COLUMNS = 4  # too few to fill a vector
NARROW_COLUMNS = 512  # up to which each part may keep its own sums of all rows
DOT_DEPTH = 32  # for each of a few rows or columns, to repay adding up the lanes of dot products
LEAST_DOT_ROWS = 24
LEAST_DEPTH_CHUNK = 128
SHORT_ROW_BYTES = 2048
SHORT_STREAMS, LONG_STREAMS = 128, 32  # rows of unpacked weights that are read side by side, if short or if long
LOAD_COST = 0.4  # of a tile's load, in multiply-adds
DEPTHWISE_ROW_COST = 2  # of a row of such a tile, which has so few terms that finding its rows counts too
TALL_TILE, MOST_FIXED_STRIDE = 8, 4 * LINE  # in rows, and in numbers
RARE_TILE_COST = 1.08  # a tile other than the first must gain this much, for each takes time to compile

# Skipping zeros
SKIPPING_SHARE = 0.6  # of A that may be other than zero
SKIPPING_FILL = 0.75  # of the sums that must be real columns
SKIPPING_ROWS = 48  # to repay fetching B into the first cache
SKIPPING_DEPTH = 64
SKIPPING_WEIGHTS = 2**16  # in a layer, to repay compiling the kernel

# 16-bit operands. Costs are in multiply-adds of float32.
LEFT_ROUNDING_COST, RIGHT_ROUNDING_COST = 8, 17  # of one number
LINE_COST = 500  # of a row's scale
SCALING_COST = 4  # of one result, after each block of terms
WORTH_MIXING = 0.9  # the share of float32's cost under which they are taken
MIXED_OVERHEAD = 1.3  # the factor that rounding adds, where the other choice is to skip zeros
MIXED_BLOCKS = 1.5  # cache blocks that the rounded B may fill
MIXED_GROWTH = 4  # of the blocks that a call gets, over which its rounding is spread
MIXED_TILE_GROWTH = 2  # and of Winograd's, whose transforms suffer once they leave the cache

# Gradients of weights
TRANSPOSED_DEPTH_BLOCK = 128  # each term of Aᵀ takes a cache line
UNPACKED_ROWS = 6 * LEAST_ROWS  # from which on a part reads Aᵀ where it lies
CROWDED_STRIDE = 256  # rows that lie a multiple of this apart share cache sets
GRADIENT_CHANNELS = 12 * LINE  # that a part packs at a time
# How much of its cache a part may fill with a sum of its own: with few rows to add, with A packed, and with A in place.
OWN_SUM_OF_FEW, OWN_SUM_PACKED, OWN_SUM_IN_PLACE = 0.1, 1, 2
OWN_SUM_UNLESS_SKIPPING = 0.5  # a factor on those, where a split by channels could skip zeros

# Direct convolution
MOST_PHASES = 32  # of a stride, each of which takes a product of its own
MANY_PHASES = 9  # beyond which col2im is faster
LARGE_SAMPLE = 2**20  # numbers, from which on memory may decide between two algorithms
MEMORY_RATIO = 64  # and by which one must exceed the other
SCATTER_FILTERS = 10  # col2im costs about as much as this many more filters
GATHER_CHANNELS = 16  # a convolution of δ wastes lanes on fewer
# With so few positions in a batch, and this many times as many filters, PyTorch's filters are used where they lie.
MOST_PATCH_ROWS, PATCH_COST = 128, 2

# Regions that leave out the padding. Costs are in multiply-adds of vectors.
MOST_REGIONS = 64
MOST_CLIPPED_TAPS = 256
TILE_COST, CALL_COST, COPY_COST = 4, 200, 10  # to store a sum, to make a call, and to copy a vector
WORTH_CLIPPING = 0.9  # the share of the cost with a padded copy under which regions are taken

# The filters' gradient from a max-pool's winners
POOLED_VECTORS, POOLED_SUMS = 4, 12  # at most, in a tile's row and in the whole tile
WINNER_COST = 4  # to find a patch
NEAR_IMAGE_BYTES, FAR_IMAGE_COST = 2**15, 1.5  # each filter goes over the image, which is slower beyond the first cache

# Regrouping
REGROUPING_COST = 1.25  # a regrouped convolution must gain this much more from Winograd, to pay for the copies
REARRANGING_COST = 16  # in multiply-adds, to copy one number of a dilated convolution's images
# The longest kernel that Winograd takes whole, and the pieces that a longer one is cut in, best first.
PIECES_OF_ONE_AXIS, PIECES_OF_TWO_AXES = (7, (5, 4, 3, 6)), (5, (4, 3, 5))
MOST_PIECES = 16  # each takes a copy of the image
MOST_JOINED = 16  # neighbouring outputs that count as one
NARROW_TILE_COST = 1.7  # in vectors: a tile one vector wide waits for loads
WORTH_CHANGING = 0.8  # the share of the direct cost under which another algorithm is taken

# Winograd. Costs are in multiply-adds of the matrix product, for each number in a spectrum.
IMAGE_COST, FILTER_COST, SCATTER_COST = 8, 16, 8
LEAST_CHANNELS = 8
CHANNEL_BLOCK = 96
LEAST_BLOCK_TILES = 48
FAR_SPECTRA = 3  # cache blocks, beyond which a product's operands have left the core's cache
LEAST_PART_TILES, MANY_PART_TILES = 12, 96
FEW_PARTS = 2
# Cache blocks that F̂ may take if each part reads all of it: with few parts and many tiles, and usually.
WHOLE_SPECTRUM_OF_FEW, WHOLE_SPECTRUM = 64, 16
LEAST_GRADIENT_ROWS = 48  # of a part, to repay reading the whole batch's spectrum
MOST_FILTER_REPEATS = 2  # parts that transform the same filters, beyond which they share F̂
FEW_TERMS = 4  # that a part transforms at least
SUMMED_AT_ONCE = 64 * LINE  # numbers of each frequency, when the parts' spectra are added up

# Winograd's audit. A pixel, or a row of the filters' gradient, is summed again if no channel reaches this share of the
# size that its spectrum foretells. Lower shares let more of a neighbour's rounding through; higher ones doubt ordinary
# data.
FAINT_OUTPUT = 1 / 3
FAINT_GRADIENT = 1 / 16  # δ varies more from pixel to pixel than activations do
FAINT_ROW, FAINT_LONG_ROW, LONG_ROW = 1 / 3, 3 / 4, 24  # so many channels are never all that faint by chance
# The most rounding in a result, over its bulk. In float64, the transforms' own coefficients add to it.
NOISE = {"float32": 2.5e-7, "float64": 4e-15, "mixed": 1.5e-4}

# Pools and element-wise work
MOST_UNROLLED_TAPS = 9  # of a window that gets a kernel of its own
LONG_TILE = 8  # vectors that share the work of finding their weights, where a resampling has many channels
SHORT_ROW = 2 * LINE  # under which a constant is repeated to make longer rows
MOST_REPEATED = 2**12  # numbers of such a constant
CACHED_BATCH = 1  # cache blocks for each part, beyond which a batch norm's output is made again for backward
# The channels and the bytes from which on an activation such as GELU is made again too, to halve its memory.
WIDE_ACTIVATION, LARGE_ACTIVATION_BYTES = 256, 2**21
