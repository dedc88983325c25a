"""loaderbench watch examples/train_plain.py --slow collate"""

import torch

import toy

if __name__ == "__main__":
    options = toy.arguments()
    model = toy.Model(options.step_time)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = toy.training_loader(options)
    for epoch in range(options.epochs):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        losses = [model(**batch)["loss"].item() for batch in toy.validation_loader()]
    print(f"{model.account()}; validation loss {sum(losses) / len(losses):.4f}")
