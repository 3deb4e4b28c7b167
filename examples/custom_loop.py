"""Your own training loop, with Darknet's gradients. This one learns one picture by heart.

python examples/custom_loop.py
"""

from pathlib import Path

import torch

from pydarknet import Loss, Network

torch.manual_seed(0)
network = Network.load(Path(__file__).with_name("shapes.cfg")).train()
criterion = Loss(network)
optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9)

images = torch.zeros(1, 3, 128, 192)  # RGB in 0..1
images[..., 32:64, 80:112] = 1
truth = torch.tensor([[0, 1, 0.5, 0.375, 1 / 6, 0.25]])  # image, class, x, y, w, h

for step in range(60):
    loss = criterion(network(images), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}, of which box {criterion.box:.3f}")
network.save("backup/custom.weights")
