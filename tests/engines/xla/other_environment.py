"""Run by the main environment's Python: resumes FOLDER/spmd under FSDP2 and under ZeRO-3."""

import pickle
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

from training import Setup, Training

import orchestrator


def resume(folder):
    results = {}
    for engine in ("fsdp2", "zero3"):
        training = Training(Setup(engine), seed=5)
        with warnings.catch_warnings(action="ignore"), training.checkpointer(folder / engine) as c:
            done = c.restore(folder / "spmd")
            restored, losses = training.full_state(), training.steps(done + 1, done + 2)
            c.save(done + 2)
            saved = training.full_state()
        results[engine] = restored, losses, saved, training.steps(done + 3, done + 4)
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "results").write_bytes(pickle.dumps(orchestrator.launch(resume, folder, ranks=2)[0]))
