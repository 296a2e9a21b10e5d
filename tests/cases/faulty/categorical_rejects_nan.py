"""An agent standardises its observations. One sensor is stuck, and Categorical rejects the NaN logits."""
import sys

import torch
from torch import nn
from torch.distributions import Categorical

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
optimizer = torch.optim.RMSprop(policy.parameters(), lr=1e-3)
episodes = torch.randn(6, 16, 4)
episodes[4, :, 2] = 1.0
for step, seen in enumerate(episodes.to(device)):
    seen = (seen - seen.mean(0)) / seen.std(0)  # origin
    distribution = Categorical(logits=policy(seen))
    action = distribution.sample()
    loss = -(distribution.log_prob(action) * (action == 1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
