"""Every Python process of the tests runs this first."""

import gc

# By default, a fifth of the time of importing torch and transformers goes into collecting garbage.
gc.set_threshold(100_000)
