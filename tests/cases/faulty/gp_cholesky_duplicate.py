"""A Gaussian process with no jitter. One batch holds a point twice, and Cholesky raises."""
import sys

import torch
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

log_length = nn.Parameter(torch.zeros((), device=device))
optimizer = torch.optim.Adam([log_length], lr=0.01)
points = torch.randn(6, 8, 6)
points[3, 1] = points[3, 0]
for step, x in enumerate(points.to(device)):
    kernel = torch.exp(-(x[:, None] - x).square().sum(-1) / log_length.exp())
    factor = torch.linalg.cholesky(kernel)  # origin
    y = x[:, :1].sin()
    loss = 0.5 * (y * torch.cholesky_solve(y, factor)).sum() + factor.diagonal().log().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
