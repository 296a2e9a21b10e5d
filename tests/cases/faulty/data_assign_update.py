"""A sign-free normalised update assigns p.data. A frozen unit's gradient is 0, and the last step divides 0 by 0."""
import sys

import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(device)
class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data = p.data - 0.01 * p.grad / p.grad.norm()  # origin


optimizer = Normalised(model.parameters())
data = torch.randn(4, 16, 4)
data[3] = 0
for step, x in enumerate(data.to(device)):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
print(model[0].weight.sum().item())
