"""Lightning with managed saves. Lightning starts the ranks itself.

    python examples/lightning_fit.py --run /tmp/lightning-demo

Run it again with more --epochs, and it resumes.
"""

import argparse

import lightning
import torch

from orchestrator.lightning import ManagedCheckpoint


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, inputs):
        loss = (self.layer(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--run", required=True)
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()

lightning.seed_everything(0)
checkpoint = ManagedCheckpoint(options.run, save_every=5, keep_last=2)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    max_epochs=options.epochs,
    callbacks=[checkpoint],
    enable_checkpointing=False,
    logger=False,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(256, 8), 16, shuffle=True))
if checkpoint.stopped:
    raise SystemExit("stopped early; the same command goes on from there")
