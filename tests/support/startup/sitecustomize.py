"""Every Python process of the tests runs this first."""

import gc
import os
import sys

# By default, a fifth of the time of importing torch and transformers goes into collecting garbage.
gc.set_threshold(100_000)


class SimulatesGpusInRanks:
    """A rank imports torch by way of this module of ours. Ray's other processes never do."""

    def find_spec(self, name, *others):
        if name == "orchestrator.actors.process_group":
            import simulated_gpu

            simulated_gpu.install()


if os.environ.get("SIMULATE_GPUS_IN_RANKS"):
    sys.meta_path.insert(0, SimulatesGpusInRanks())
