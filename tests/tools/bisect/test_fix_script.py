"""`bisect -- COMMAND` on real programs, and the fix.py that it writes, run with no nanhound."""

import json
import re
import subprocess
import sys

import pytest
from support import ROOT

JOB = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm, self.out = nn.Linear(8, 16), nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)

    def forward(self, x):
        return self.out(self.norm(self.a(x) * self.b(x)))

model = Gated()
if "--fix" in sys.argv:
    import fix
    fix.apply(model)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if os.path.exists("saved.pt"):
    weights, start = torch.load("saved.pt")
    model.load_state_dict(weights)
for step in range(start, int(sys.argv[1])):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(step)) * (400 if step == 17 else 1)
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
    if step % 5 == 4:
        torch.save((model.state_dict(), step + 1), "saved.pt")
"""


def losses_without_nanhound(folder, *arguments):
    program = "import runpy, sys; sys.modules['nanhound'] = None; del sys.argv[0]; "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=folder, text=True)
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_a_job_that_resumes_is_fixed_and_keeps_its_checkpoint(nanhound, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    losses_without_nanhound(tmp_path, "job.py", "10")
    checkpoint = (tmp_path / "saved.pt").read_bytes()

    result = nanhound("bisect", "--json", "-o", "fix.json", "--", sys.executable, "job.py", "1000000")
    assert (tmp_path / "saved.pt").read_bytes() == checkpoint
    if "cannot guard your files" in result.stderr:
        pytest.skip("this system has no seccomp notification")
    answer = json.loads(result.stdout)
    assert answer["verified"] and answer["script"]["proved"], answer
    # Ten steps after step 17, and the trial ends inside the last of them.
    assert "step 26 " in result.stderr and "step 27 " not in result.stderr
    assert re.search(r"trial 2 \(at most \d+ left\)", result.stderr)
    assert "job.py:12, `return self.out(" in " ".join(answer["advice"])
    losses = losses_without_nanhound(tmp_path, "job.py", "28", "--fix")
    assert losses[-1] == pytest.approx(answer["script_last_loss"], abs=1e-4)
    assert losses[-1] == pytest.approx(answer["fp32_last_loss"], rel=0.02, abs=1e-3)


def test_a_run_that_diverges_first_is_not_called_cured(nanhound, tmp_path):
    program = """
import torch
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(200):
    optimizer.param_groups[0]["lr"] = 0.1 if step < 30 else 4.3
    loss = (weight - 0.5).half().square().float().mean() + 1
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
    (tmp_path / "job.py").write_text(program)
    answer = json.loads(nanhound("bisect", "--json", "--", sys.executable, "job.py").stdout)
    assert (answer["verified"], answer["fp32_cures"], answer["script"]) == (False, False, None)
    assert "left its course" in answer["reason"]
    assert answer["fp32_sites"]


def test_a_fix_that_matches_no_site_is_an_error(nanhound, tmp_path):
    site = {"op": "aten::mul", "module": "gone", "frame": {"file": "old.py", "line": 3}}
    (tmp_path / "stale.json").write_text(json.dumps({"version": 1, "fp32_sites": [site]}))
    result = nanhound.python("import torch; torch.ones(2).half() * 2", "--fix", "stale.json")
    assert result.returncode == 2
    assert re.search("stale.json matches no site.* in gone at old.py:3", result.stderr)


def test_flan_t5_in_half(nanhound, tmp_path):
    example = str(ROOT / "examples" / "flan_t5.py")
    [fp32] = losses_without_nanhound(tmp_path, example, "--fp32")

    traced = nanhound("run", "--", sys.executable, example)
    assert traced.returncode == 0
    assert float(re.search(r"loss (\S+)", traced.stdout)[1]) != pytest.approx(fp32, rel=0.02)
    first = json.loads(nanhound("show", "--json").stdout)["findings"][0]
    assert (first["severity"], first["kind"]) == ("warning", "overflow")
    assert first["module"].startswith("encoder.block.2.layer.1")
    replay = json.loads(nanhound("replay", "--json").stdout)
    assert (replay["reproduced"], replay["fp32_cures"]) == (True, True)

    answer = json.loads(
        nanhound("bisect", "--json", "-o", "fix.json", "--", sys.executable, example, timeout=900).stdout
    )
    assert answer["verified"] and answer["script"]["proved"], answer
    modules = answer["script"]["fp32_modules"]
    assert len(modules) <= 3 and all(re.fullmatch(r"encoder\..*\.wo", name) for name in modules)
    assert losses_without_nanhound(tmp_path, example, "--fix") == [pytest.approx(fp32, rel=0.01)]
