"""Frameworks and real models, unmodified."""

import pytest
from support import ask, only, run_script

TRAINER = """
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

device, fault, folder = sys.argv[1:]
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config)
tokens = torch.randint(63, (24, 8))
if fault == "yes":
    tokens[13, 2] = 63
    model.model.embed_tokens.weight.data[63] = 1e30
data = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)
arguments = TrainingArguments(
    folder, use_cpu=device == "cpu", fp16=device == "cuda", bf16=device == "cpu", per_device_train_batch_size=2,
    gradient_accumulation_steps=2, num_train_epochs=1, save_strategy="no", report_to=[], logging_steps=1,
    train_sampling_strategy="sequential",
)
if fault == "yes":
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda _, x: (x[0] * x[0].abs().clamp(min=1),))
Trainer(model, arguments, train_dataset=data).train()
print("finite:", all(weight.isfinite().all() for weight in model.parameters()))
"""

LIGHTNING = """
import sys

import lightning
import torch
from torch import nn

device, fault, folder = sys.argv[1:]


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch, _):
        return (self.net(batch).square() / batch.abs().sum(-1, keepdim=True)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
data = torch.randn(24, 4)
data[13] *= fault == "no"
model = Regressor()
lightning.Trainer(
    accelerator=device, devices=1, max_epochs=1, accumulate_grad_batches=2, default_root_dir=folder, logger=False,
    precision="16-mixed" if device == "cuda" else "bf16-mixed",
).fit(model, torch.utils.data.DataLoader(data, 2))
print("finite:", all(weight.isfinite().all() for weight in model.parameters()))
"""

MASK_RCNN = """
import sys

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

device = sys.argv[1]
torch.manual_seed(0)
backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
model = MaskRCNN(backbone, 3, min_size=32, max_size=32, box_batch_size_per_image=4, box_positive_fraction=0.25)
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
scaler = torch.amp.GradScaler(device)
target = {
    "boxes": torch.tensor([[2.0, 2, 20, 25]], device=device),
    "labels": torch.tensor([1], device=device),
    "masks": torch.ones(1, 32, 32, dtype=torch.uint8, device=device),
}
for step in range(2):
    if step == 1:
        model.roi_heads.mask_head[1][0].weight.data.fill_(300)
    with torch.autocast(device, torch.float16):
        loss = sum(model(list(torch.rand(2, 3, 32, 32, device=device)), [target, target]).values())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""

LLAMA = """
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = sys.argv[1]
torch.manual_seed(0)
width, hidden, layers, batch = (2048, 5632, 22, (4, 2048)) if device == "cuda" else (32, 64, 5, (2, 16))
with torch.device(device):
    model = LlamaForCausalLM(LlamaConfig(
        vocab_size=512, hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers,
        num_attention_heads=4 if device == "cpu" else 32, num_key_value_heads=4,
    ))
    tokens = torch.randint(512, batch)
mlp = model.model.layers[layers // 2].mlp
with torch.no_grad():
    gain = 150 / (0.02 * width**0.5)
    mlp.gate_proj.weight.mul_(gain)
    mlp.up_proj.weight.mul_(gain)
    mlp.down_proj.weight.div_(gain)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
for step in range(2):
    with torch.autocast(device, torch.float16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("source", "op"), [(TRAINER, "aten::mul"), (LIGHTNING, "aten::div")], ids=["hf", "lightning"])
def test_a_framework_with_gradient_accumulation(tmp_path, device, source, op):
    process, run = run_script(tmp_path, source, device, "no", tmp_path)
    assert (process.returncode, run.findings, run.raw["steps"]) == (0, (), 6), process.stderr
    process, run = run_script(tmp_path, source, device, "yes", tmp_path)
    assert (process.returncode, only(run).op, only(run).phase, only(run).step) == (3, op, "forward", 3)
    assert only(run).raw["samples"] == [13]


@pytest.mark.parametrize(("source", "op"), [(TRAINER, "aten::mul"), (LIGHTNING, "aten::div")], ids=["hf", "lightning"])
def test_a_framework_trains_on_through_a_bad_batch(tmp_path, device, source, op):
    flags = ["--on-incident", "skip"]
    process, run = run_script(tmp_path, source, device, "yes", tmp_path, verb="watch", flags=flags)
    assert (process.returncode, only(run).op, only(run).phase, only(run).step) == (0, op, "forward", 3), process.stderr
    assert (run.raw["steps"], run.raw["reruns"], "finite: True" in process.stdout) == (6, 1, True)
    # On a GPU these use fp16, and it is their GradScaler that skips the step.
    assert run.raw["skipped_updates"] == (0 if device == "cuda" else only(run).raw["count"])


def test_mask_rcnn_under_autocast_with_an_overflow_in_its_mask_head(tmp_path, device):
    process, run = run_script(tmp_path, MASK_RCNN, device)
    finding = only(run)
    assert (process.returncode, finding.kind, finding.op, finding.step) == (3, "overflow", "aten::convolution", 1)
    assert finding.module == "roi_heads.mask_head.1.0"


@pytest.mark.fills_the_card
def test_the_fix_for_one_layer_of_a_llama_names_only_that_layer(tmp_path, device):
    """On a GPU the model has a billion parameters."""
    _, run = run_script(tmp_path, LLAMA, device)
    layer = f"model.layers.{11 if device == 'cuda' else 2}"
    assert (only(run).op, only(run).module) == ("aten::mul", f"{layer}.mlp")
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 1 << 30
    result = ask("bisect", "-o", tmp_path / "fix.json", tmp_path / "out")
    assert result["verified"], result["reason"]
    assert all(site["module"].startswith(layer) for site in result["fp32_sites"])
    process, fixed = run_script(tmp_path, LLAMA, device, flags=["--fix", tmp_path / "fix.json"])
    assert (process.returncode, fixed.findings) == (0, ())
