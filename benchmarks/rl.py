"""How long verl's driver waits for a save: with the plug-in, and with verl's own checkpoints."""

import statistics
import sys
from pathlib import Path

from measuring import ROUNDS, Report, scratch, sized

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import verl_rig

WARM_UP = 1  # saves


def stalls(folder, plugin):
    """Give the time of each `_save_checkpoint`, as verl itself has logged it."""
    overrides = [
        *("--width", sized(1024, 32), f"trainer.total_training_steps={WARM_UP + ROUNDS}"),
        *("trainer.save_freq=1", "trainer.resume_mode=disable"),
        *("trainer.max_actor_ckpt_to_keep=1", "trainer.max_critic_ckpt_to_keep=1"),
        f"trainer.default_local_dir={folder}/{'ours' if plugin else 'theirs'}",
    ]
    result = verl_rig.train(folder, *overrides, plugin=plugin)
    if result.returncode:
        sys.exit(result.stdout)
    return [step["timing_s/save_checkpoint"] for step in verl_rig.metrics(folder)[-1].values()]


def main():
    report = Report()
    with scratch() as folder:
        theirs, ours = (stalls(folder, plugin) for plugin in (False, True))
        size = sum(f.stat().st_size for f in (folder / "ours").rglob("*") if f.is_file())
    report.figure("Actor and critic, two ranks", f"{size / 2**20:.0f} MiB")
    report.ratio("Driver's stall, first save", ours[0], "verl's own", theirs[0])
    later = [statistics.median(each[WARM_UP:]) for each in (ours, theirs)]
    report.ratio("Driver's stall, later saves", later[0], "verl's own", later[1], target=0.2)


if __name__ == "__main__":
    main()
