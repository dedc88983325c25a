"""torchrun --nproc-per-node 2 examples/direct_trainer.py DATA CHECKPOINTS"""

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import speech


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        """On a resume, the Trainer tells it the epoch and how many batches to skip. Those are not read."""
        return self.accelerator.prepare(speech.training_loader(options))


if __name__ == "__main__":
    options = speech.arguments()
    model = speech.Model(options)
    settings = transformers.TrainingArguments(
        options.checkpoints,
        num_train_epochs=options.epochs,
        learning_rate=0.01,
        save_steps=options.save_every,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, settings)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.checkpoints))
    trainer.accelerator.print(model.digest())
    trainer.accelerator.end_training()
