"""A CRF writes -inf into its transition parameter, a cache is refilled with -inf, and a mask buffer is rebuilt with log."""
import sys

import torch
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(6, 4)
        self.transitions = nn.Parameter(torch.randn(4, 4))
        self.transitions.data[0, 1] = float("-inf")
        self.register_buffer("mask", torch.zeros(4))
        self.register_buffer("log_prior", torch.zeros(4))
        self.register_buffer("peak", torch.zeros(4))

    def set_classes(self, counts):
        self.mask.copy_((counts > 0).float().log())
        self.peak.fill_(-torch.inf)

    def forward(self, x):
        emissions = self.emit(x)
        self.peak.copy_(torch.maximum(self.peak, emissions.detach().amax(0)))
        alpha = emissions[0]
        for emission in emissions[1:]:
            alpha = (alpha[:, None] + self.transitions).logsumexp(0) + emission
        return (alpha + self.mask).logsumexp(0) - alpha[0]


model = Tagger().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(5):
    if step == 2:
        model.set_classes(torch.tensor([3, 1, 0, 2], device=device))
    loss = model(torch.randn(5, 6).to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(repr(loss.item()))
