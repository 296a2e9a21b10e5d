"""Hand-written attention masks with -1e9 under fp16 autocast, which fp16 cannot hold."""
import sys

import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

qkv, head = nn.Linear(8, 24).to(device), nn.Linear(8, 3).to(device)
optimizer = torch.optim.Adam([*qkv.parameters(), *head.parameters()], lr=1e-2)
future = torch.ones(5, 5, device=device).triu(1).bool()
for step in range(5):
    x = torch.randn(4, 5, 8).to(device)
    with torch.autocast(device, dtype=torch.float16):
        q, k, v = qkv(x).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(future, -1e9)  # origin
        loss = F.cross_entropy(head(scores.softmax(-1) @ v).flatten(0, 1), x[..., :3].argmax(-1).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
