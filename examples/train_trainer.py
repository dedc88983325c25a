"""loaderbench watch examples/train_trainer.py --slow storage"""

import tempfile

import torch
import transformers

import toy


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        """The stock one takes neither a sampler nor a worker_init_fn."""
        return self.accelerator.prepare(toy.training_loader(options, sharded_later=self.args.world_size))


if __name__ == "__main__":
    options = toy.arguments()
    model = toy.Model(options.step_time)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        validation = toy.validation_loader()
        trainer = Trainer(model, settings, validation.collate_fn, validation.dataset, validation.dataset)
        trainer.train()
        trainer.evaluate()
    trainer.accelerator.print(model.account())
