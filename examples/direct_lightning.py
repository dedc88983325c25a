"""python examples/direct_lightning.py DATA CHECKPOINTS --ranks 2"""

import lightning
import torch

import speech


class Module(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.model = speech.Model(options)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    options = speech.arguments()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        options.checkpoints, "last", every_n_train_steps=options.save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        devices=options.ranks, max_epochs=options.epochs, callbacks=[saving], logger=False, enable_progress_bar=False
    )
    module, checkpoint = Module(options), options.checkpoints / "last.ckpt"
    # Lightning tells the loader its epoch, and keeps its state in the checkpoint.
    trainer.fit(module, speech.training_loader(options), ckpt_path=checkpoint if checkpoint.exists() else None)
    if trainer.is_global_zero:
        print(module.model.digest())
