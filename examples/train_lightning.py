"""loaderbench watch examples/train_lightning.py --ranks 2 --slow rank"""

import lightning
import torch

import toy


class Module(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.options, self.model = options, toy.Model(options.step_time)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return toy.training_loader(self.options, self.global_rank, self.trainer.world_size)

    def val_dataloader(self):
        return toy.validation_loader()


if __name__ == "__main__":
    options = toy.arguments()
    module = Module(options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        devices=options.ranks, max_epochs=options.epochs, check_val_every_n_epoch=options.epochs, **quiet
    )
    trainer.fit(module)
    if trainer.is_global_zero:
        print(module.model.account())
