"""WGAN-GP with a hand-written gradient norm. A blank image turns every ReLU of the critic off, so its gradient is 0."""
import sys

import torch
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

generator = nn.Linear(4, 8).to(device)
critic = nn.Sequential(nn.Linear(8, 32, bias=False), nn.ReLU(), nn.Linear(32, 1)).to(device)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3)
c_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
images = torch.randn(6, 16, 8)
images[3, 5] = 0
for step in range(6):
    real = images[step].to(device).requires_grad_()
    fake = generator(torch.randn(16, 4).to(device))
    score = critic(real)
    (gradient,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    norm = torch.sqrt((gradient**2).sum(1))  # origin
    loss = critic(fake.detach()).mean() - score.mean() + 10 * (norm - 1).square().mean()
    c_optimizer.zero_grad()
    loss.backward()
    c_optimizer.step()
    g_optimizer.zero_grad()
    (-critic(fake).mean()).backward()
    g_optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
