"""Your own training loop, with the cfg's augmentation and Darknet's gradients.

python examples/custom_loop.py DATA CFG [WEIGHTS]
"""

import sys

import torch

from pydarknet import Loss, Network, TrainingSet

data, *model = sys.argv[1:]
torch.manual_seed(0)
network = Network.load(*model).train()
samples = TrainingSet(data, network, seed=0)
loader = torch.utils.data.DataLoader(samples, 8, shuffle=True, collate_fn=samples.collate)
criterion = Loss(network)
optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)

for epoch in range(10):
    losses = []
    for images, truth in loader:
        loss = criterion(network(images), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        network.seen += len(images)  # A [region] head warms up by it.
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
network.save("backup/custom.weights")
