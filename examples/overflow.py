"""Trains a gated MLP in fp16. One batch is far too loud, and the product of the two branches overflows."""

import torch
from torch import nn


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.silu(self.gate(x)) * self.up(x)
        result: torch.Tensor = self.down(hidden)
        return result


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), GatedMLP(32), nn.LayerNorm(32), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20)
    batches = torch.randn(10, 16, 32)
    batches[7, 5] *= 1500

    for step, x in enumerate(batches.to(device)):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(-1))
        optimizer.zero_grad()
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
