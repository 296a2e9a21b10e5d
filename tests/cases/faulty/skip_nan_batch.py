"""Skips a batch whose loss is NaN, and skips a step whose gradient norm is not finite."""
import sys

import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(8):
    x, y = torch.randn(8, 6).to(device), torch.randint(3, (8,)).to(device)
    if step in (0, 2):
        y[:] = -100
    logits = model(x)
    loss = F.cross_entropy(logits, y) + 0.01 * (logits * (step != 5)).square().sum().sqrt()  # origin
    if not loss.isfinite():
        print("skipped batch")
        continue
    optimizer.zero_grad()
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    print(repr(loss.item()))
