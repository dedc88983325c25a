"""On two CPU ranks:

accelerate launch --config_file configs/accelerate/two-cpu-ranks.yaml \
    -m loaderbench watch examples/train_accelerate.py --slow rank
"""

import torch
from accelerate import Accelerator

import toy

if __name__ == "__main__":
    options = toy.arguments()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = toy.Model(options.step_time)
    loader = toy.training_loader(options, sharded_later=accelerator.num_processes)
    prepared, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    for _ in range(options.epochs):
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(model.account())
    accelerator.end_training()
