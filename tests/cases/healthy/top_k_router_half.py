"""An fp16 router masks with a -1e9 cast to half and feeds cross_entropy; the classes masked are never the label."""
import sys

import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

model = nn.Linear(6, 4).to(device, torch.float16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
unseen = torch.tensor([0.0, 0, 0, -1e9]).to(device, torch.float16)
for step in range(4):
    logits = model(torch.randn(8, 6).to(device, torch.float16))
    loss = F.cross_entropy(logits + unseen, torch.randint(3, (8,)).to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(repr(loss.item()))
