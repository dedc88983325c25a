"""torchrun --nproc-per-node 2 examples/direct_plain.py DATA CHECKPOINTS"""

import os

import torch
import torch.distributed as dist

import speech

if __name__ == "__main__":
    options = speech.arguments()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    model, loader = speech.Model(options).to(device), speech.training_loader(options, device)
    step, checkpoint = 0, options.checkpoints / "last.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])  # on any number of ranks
        step = saved["step"]
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=1)
    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            parallel(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % options.save_every == 0 and dist.get_rank() == 0:  # one rank's state serves all
                draft = checkpoint.with_suffix(".draft")
                torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "step": step}, draft)
                draft.replace(checkpoint)
    if dist.get_rank() == 0:
        print(model.digest())
    dist.destroy_process_group()
