"""On two CPU ranks:

accelerate launch --config_file configs/accelerate/two-cpu-ranks.yaml examples/direct_accelerate.py DATA CHECKPOINTS
"""

import torch
from accelerate import Accelerator

import speech

if __name__ == "__main__":
    options = speech.arguments()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, loader = speech.Model(options), speech.training_loader(options)
    prepared, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), loader)
    checkpoint = options.checkpoints / "last"
    if checkpoint.exists():
        accelerator.load_state(checkpoint, map_location="cpu")  # which has the loader's too: nothing needs skipping
    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if model.steps % options.save_every == 0:
                accelerator.save_state(checkpoint)
    accelerator.print(model.digest())
    accelerator.end_training()
