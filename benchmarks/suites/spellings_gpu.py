"""Many spellings of a product, a row sum, a column sum, a softmax and a sweep beside the plain one, on the GPU."""

from benchmarks.spellings import suite

SUITE = suite(gpu=True)
