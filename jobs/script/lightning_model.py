"""A Lightning script that knows nothing of Raykiln. It fits a sine."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset


class Sine(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, batch, _):
        self.log("train/loss", loss := mse_loss(self.net(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, _):
        self.log("val/loss", mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def loader(count):
    x = torch.rand(count, 1) * 6 - 3
    return DataLoader(TensorDataset(x, x.sin()), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--checkpoints", default="checkpoints")
    args = parser.parse_args()
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=args.epochs,
        num_nodes=args.nodes,
        devices=args.devices,
        strategy="ddp",
        logger=MLFlowLogger(),
        log_every_n_steps=4,
        callbacks=[ModelCheckpoint(args.checkpoints, save_last=True)],
    )
    trainer.fit(Sine(args.lr), loader(256), loader(64), ckpt_path="last")
