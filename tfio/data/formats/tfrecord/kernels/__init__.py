"""The numba kernels. Importing one of these modules compiles it, or loads it from numba's cache.

Their input is untrusted, so they compare every position with the end of its record. They also load whole
words and vectors, which may reach past that end: each input buffer ends in `SLACK_BYTES` of any content.
All arithmetic is in int64, because numba turns a mix of signed and unsigned integers into floats.
"""

SLACK_BYTES = 80
