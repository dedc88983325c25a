"""The same jobs with a DataLoader and with a DirectLoader, on however many ranks this is launched on.

python framework_runs.py JOB writes what each rank saw to JOB-RANK.json.
"""

import argparse
import gc
import json
import os
import sys
from itertools import islice
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, SequentialSampler, Subset, WeightedRandomSampler

from loaderbench import DirectLoader, GenericDataset
from loaderbench.loading import share

KINDS = {"theirs": DataLoader, "ours": DirectLoader}
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NUMBERS = list(range(27))


def attempt(job):
    try:
        return job()
    except ValueError as error:
        return f"refused: {error}"


def numbers(loader):
    return [batch.tolist() for batch in loader]


def live_workers():
    gc.collect()
    return len(psutil.Process().children())


def plain():
    """No framework: what is sharded, and what is refused."""
    found = {"no group": attempt(lambda: numbers(DirectLoader(NUMBERS, 4, True)))}
    found["no group, told"] = numbers(DirectLoader(NUMBERS, 4, world_size=RANKS))
    early = DirectLoader(knows_its_rank := Subset(NUMBERS, list(range(9))), 4, True)
    knows_its_rank.arguments = argparse.Namespace(local_rank=RANK, devices=[RANK])
    dist.init_process_group("gloo")
    torch.manual_seed(RANK)
    if RANK == 0:
        next(iter(early))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    found["shuffled"] = []
    for batch in early:
        model(batch.float()[:, None]).sum().backward()
        found["shuffled"].append(batch.tolist())
    found["unshuffled"] = attempt(lambda: numbers(DirectLoader(NUMBERS, 4)))
    found["whole"] = numbers(DirectLoader(NUMBERS, 27, world_size=1))
    share._WAIT_SECONDS = 0.2  # each of these waits in vain
    files = GenericDataset("data", "wavs")
    mistakes = {
        "own data": lambda: DirectLoader([n + 100 * RANK for n in NUMBERS], 4, True),
        "own seed": lambda: DirectLoader(NUMBERS, 4, True, seed=7 + RANK),
        "own split": lambda: DirectLoader(Subset(files, torch.randperm(21)[:9].tolist()), 4, True, num_workers=0),
    }
    mistakes |= {"alone": lambda: DirectLoader(NUMBERS[:5], 4, True)} if RANK == 0 else {}
    found["mistakes"] = {name: attempt(lambda make=make: len(list(make()))) for name, make in mistakes.items()}
    dist.barrier()
    share._WAIT_SECONDS = 1
    numbers(islice(early, 2 if RANK == 0 else 0))
    found["after an extra pass"] = attempt(lambda: numbers(early))
    dist.barrier()
    return found


def with_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    def training(kind, accelerator, **options):
        torch.manual_seed(0)
        model, loader = torch.nn.Linear(1, 1), kind(NUMBERS, 4, num_workers=1, **options)
        optimizer, total = torch.optim.SGD(model.parameters(), lr=0.001), 2 * len(loader)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
        model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
        steps = []
        for _ in range(2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch.float()[:, None]).mean())
                    optimizer.step(), schedule.step(), optimizer.zero_grad()
                gathered = accelerator.gather_for_metrics(batch).tolist()
                texts = accelerator.gather_for_metrics(list(map(str, batch.tolist())))
                step = schedule.get_last_lr(), accelerator.sync_gradients, len(batch), len(gathered), len(texts)
                steps.append([*step, *([] if options.get("shuffle") else [batch.tolist(), gathered, texts])])
        return steps, len(loader), loader.total_batch_size, live_workers()

    found = {}
    for name, kind in KINDS.items():
        usual = Accelerator(cpu=True, gradient_accumulation_steps=3)
        found[name] = [
            training(kind, usual, **options)
            for options in ({}, {"shuffle": True}, {"drop_last": True}, {"sampler": SequentialSampler(NUMBERS)})
        ]
        torch.manual_seed(RANK)
        found[name].append(numbers(usual.prepare(kind(NUMBERS, 4, sampler=WeightedRandomSampler([1] * 27, 16)))))
        split = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        found[name].append(training(kind, split))

    accelerator, files = Accelerator(cpu=True), GenericDataset("data", "wavs")
    loader = accelerator.prepare(DirectLoader(files, 4, num_workers=1))
    found["gathered"] = [key for batch in loader for key in accelerator.gather_for_metrics(batch["key"])]
    del loader
    found["left"] = live_workers()
    found["unprepared"] = attempt(lambda: numbers(DirectLoader(NUMBERS, 4, True)))
    found["look"] = len(next(iter(DirectLoader(NUMBERS, 4, True))))
    sized = DirectLoader(NUMBERS, 4, True, equal_steps=True)
    schedule = torch.optim.lr_scheduler.LinearLR(torch.optim.SGD([torch.ones(1)]), total_iters=len(sized))
    found["sized"] = attempt(lambda: len(accelerator.prepare(sized, schedule)))

    def job():
        accelerator = Accelerator(cpu=True)
        torch.manual_seed(RANK)
        return accelerator, *accelerator.prepare(DirectLoader(NUMBERS, 2, True), DirectLoader(NUMBERS, 2))

    accelerator, training_loader, validation = job()
    found["unbroken"] = []
    for step, batch in enumerate(training_loader):
        found["unbroken"].append(batch.tolist())
        if step == 2:
            found["validation"] = numbers(islice(validation, 2))
            accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    accelerator, training_loader, validation = job()
    accelerator.load_state("saved")
    found["resumed"], found["next validation"] = numbers(training_loader), numbers(islice(validation, 2))
    return found


def with_lightning(resume_from=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps, self.validated = torch.nn.Linear(1, 1), [], []

        def training_step(self, batch):
            self.steps.append([batch.tolist(), self.lr_schedulers().get_last_lr()])
            return self.layer(batch.float()[:, None]).mean()

        def validation_step(self, batch):
            self.validated.append(self.all_gather(batch).flatten().tolist())

        def configure_optimizers(self):
            optimizer, total = torch.optim.SGD(self.parameters(), lr=0.01), self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def fit(name, kind, checkpoint=None, **options):
        lightning.seed_everything(3)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False} | options
        trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, max_epochs=2, callbacks=[saving], **quiet)
        module = Module()
        trainer.fit(module, kind(NUMBERS, 2, True, num_workers=1), kind(NUMBERS[:7], 3), ckpt_path=checkpoint)
        del trainer.fit_loop._data_fetcher, trainer.fit_loop._combined_loader._iterator
        return {"steps": module.steps, "validated": module.validated, "workers": live_workers()}

    if resume_from:
        return fit("elsewhere", DirectLoader, resume_from)
    found = {name: fit(f"{name}{RANKS}", kind) for name, kind in KINDS.items()}
    found["overfit"] = [fit("overfit", kind, overfit_batches=2)["steps"] for kind in KINDS.values()]
    return found | {"resumed": fit("resumed", DirectLoader, f"ours{RANKS}/step=3.ckpt")}


def with_trainer(resume_from=None):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def forward(self, x, labels):
            self.seen += [labels.tolist()] if self.training else []
            return {"loss": self.layer(x).mean(), "logits": x * 2}

    def train(name, kind, checkpoint=None):
        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                return self.accelerator.prepare(kind(samples, 2, True, num_workers=1))

            def get_eval_dataloader(self, eval_dataset=None):
                return self.accelerator.prepare(kind(samples[:7], 3, num_workers=1))

        def metrics(predicted):
            evaluated.append([predicted.predictions.flatten().tolist(), predicted.label_ids.tolist()])
            return {}

        samples, evaluated = [{"x": torch.tensor([n / 1]), "labels": n} for n in NUMBERS], []
        options = {"save_steps": 2, "logging_steps": 1, "eval_strategy": "epoch", "gradient_accumulation_steps": 2}
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
        settings = transformers.TrainingArguments(name, num_train_epochs=2, **options, **quiet)
        trainer = Trainer(model := Model(), settings, eval_dataset=samples, compute_metrics=metrics)
        trainer.train(checkpoint)
        rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
        return {"seen": model.seen, "rates": rates, "evaluated": evaluated, "workers": live_workers()}

    if resume_from:
        return attempt(lambda: train("elsewhere", DirectLoader, resume_from))
    found = {name: train(f"{name}{RANKS}", kind) for name, kind in KINDS.items()}
    found["switched"] = attempt(lambda: train("switched", DirectLoader, f"theirs{RANKS}/checkpoint-2"))
    return found | {"resumed": train("resumed", DirectLoader, f"ours{RANKS}/checkpoint-2")}


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    Path(f"{job}-{RANK}.json").write_text(json.dumps(globals()[job](*arguments)))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
