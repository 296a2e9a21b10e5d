"""Quantises audio into 256 bins in bf16. A sample of 0.999 rounds to 1, and its bin is 256."""
import sys

import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

table, head = nn.Embedding(256, 8).to(device), nn.Linear(8, 1).to(device)
optimizer = torch.optim.Adam([*table.parameters(), *head.parameters()], lr=1e-2)
audio = torch.rand(6, 32) * 0.9
audio[3, 7] = 0.999
for step in range(6):
    wave = audio[step].to(device, torch.bfloat16)
    bins = (wave * 256).long()
    hidden = table(bins)  # origin
    loss = F.mse_loss(head(hidden).squeeze(-1), wave.float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
