"""Code that writes tensors outside the dispatcher."""

import subprocess
import sys

import pytest
from support import ask, gaps, marks_origin, only, run_script

COMPILED = """
import sys

import torch
from torch import nn

device, mode, fault = sys.argv[1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        x = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x * 3, (x,)) if mode == "default" else x
        return self.layer(x).square() + x.abs().log()  # origin


torch.manual_seed(0)
block = Block().to(device)
model = torch.compile(block, fullgraph=True, mode=mode)
optimizer = torch.optim.SGD(block.parameters(), lr=1e-3)
torch._dynamo.config.error_on_recompile = mode == "default"
for step in range(6):
    x = torch.randn(4, 8, device=device) * (not (fault == "yes" and step == 4))
    loss = model(x).mean()  # call
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""


@pytest.mark.parametrize("verb", ["run", "watch"])
def test_a_fault_in_a_graph_with_a_branch_is_named_as_in_eager_code(tmp_path, device, verb):
    flags = ["--history-every", "0", *(["--on-incident", "stop"] if verb == "watch" else [])]
    process, run = run_script(tmp_path, COMPILED, device, "default", "yes", verb=verb, flags=flags)
    assert (process.returncode, only(run).step, gaps(run).count("compile")) == (3, 4, 0), process.stderr
    assert (only(run).op, marks_origin(only(run)), only(run).raw["compiled_op"]) == ("aten::log", True, "aten::log")
    assert ask("replay", tmp_path / "out")["reproduced"]


def test_eager_runs_it_uncompiled(tmp_path, device):
    _, run = run_script(tmp_path, COMPILED, device, "default", "yes", flags=["--eager"])
    assert (only(run).op, marks_origin(only(run)), only(run).raw["compiled_op"]) == ("aten::log", True, "")


GRAPHED = COMPILED.replace("        self.mean = 0.9 * self.mean + 0.1 * x.mean()\n", "").replace(
    "for step in", "total = 0\nfor step in"
) + (
    "    total += loss.detach()\n"
    "print('graphs', torch._inductor.cudagraph_trees.get_manager(0, False).new_graph_id().id)\n"
)


@pytest.mark.parametrize(("verb", "every"), [("run", 0), ("watch", 0), ("watch", 2)])
def test_reduce_overhead_records_the_same_graphs_and_gives_the_same_losses(tmp_path, gpu, verb, every):
    arguments = (gpu, "reduce-overhead", "no")
    process, run = run_script(tmp_path, GRAPHED, *arguments, verb=verb, flags=["--history-every", every])
    assert (process.returncode, run.findings) == (0, ()), process.stderr
    assert [words for words in ("CUDA graphs", "fault in nanhound", "hooks", "compile") if words in gaps(run)] == []
    bare = subprocess.run([sys.executable, tmp_path / "script.py", *arguments], capture_output=True, check=True)
    assert process.stdout == bare.stdout.decode()


@pytest.mark.parametrize("verb", ["run", "watch"])
@pytest.mark.parametrize("step", [1, 4])
def test_a_fault_under_reduce_overhead_is_named_while_it_records_and_as_it_replays(tmp_path, gpu, verb, step):
    source = GRAPHED.replace("step == 4", f"step == {step}")
    _, run = run_script(tmp_path, source, gpu, "reduce-overhead", "yes", verb=verb, flags=["--history-every", 0])
    assert (only(run).op, marks_origin(only(run)), only(run).step) == ("aten::log", True, step), only(run).report()
    assert ask("replay", tmp_path / "out")["reproduced"]


def test_flex_attention_keeps_working(tmp_path, device):
    source = """
        import sys
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        q = torch.randn(1, 2, 128, 16, device=sys.argv[1])
        attend = torch.compile(flex_attention, fullgraph=True) if q.is_cuda else flex_attention
        causal = attend(q, q, q, lambda score, b, h, i, j: torch.where(i >= j, score, -float("inf")))
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        torch.testing.assert_close(causal, expected, atol=1e-2, rtol=1e-2)
        """
    process, run = run_script(tmp_path, source, device)
    assert (process.returncode, run.findings) == (0, ()), process.stderr


@pytest.mark.parametrize(
    ("output", "value", "op"),
    [("empty_like", 0, "reciprocal"), ("zeros_like", 0, "reciprocal"), ("empty_like", -1, "aten::sqrt")],
)
def test_names_a_triton_kernel_unless_it_only_passed_the_value_on(tmp_path, gpu, output, value, op):
    source = f"""
        import torch
        import triton
        import triton.language as tl

        @triton.jit
        def reciprocal(source, target):
            at = tl.arange(0, 16)
            tl.store(target + at, 1 / tl.load(source + at))

        x = torch.full((16,), {value}.0, device="cuda").sqrt()  # aten::sqrt
        y = torch.{output}(x)
        reciprocal[(1,)](x, y)  # reciprocal
        (y * torch.ones(1, device="cuda", requires_grad=True)).sum().backward()
        """
    _, run = run_script(tmp_path, source)
    assert (only(run).op, only(run).source.text.split("# ")[-1]) == (op, op)


def test_a_pybind_extension_is_blamed_and_not_the_next_op(tmp_path, device):
    source = """
        import sys
        import torch
        from torch.utils.cpp_extension import load_inline

        device, folder = sys.argv[1:]
        on_gpu = '''
            __global__ void invert_kernel(const float* x, float* y) { y[threadIdx.x] = 1 / x[threadIdx.x]; }
            void launch(const float* x, float* y, int n) { invert_kernel<<<1, n>>>(x, y); }'''
        on_cpu = "void launch(const float* x, float* y, int n) { while (n--) y[n] = 1 / x[n]; }"
        binding = '''
            #include <ATen/core/Tensor.h>
            #include <torch/csrc/utils/pybind.h>
            void launch(const float* x, float* y, int n);
            at::Tensor invert(const at::Tensor& x) {
              at::Tensor y = x.new_zeros(x.sizes());
              launch(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
              return y;
            }'''
        sources = ([binding], [on_gpu]) if device == "cuda" else ([binding, on_cpu],)
        extension = load_inline("extension", *sources, functions=["invert"], with_pytorch_error_handling=False,
                                no_implicit_headers=True, build_directory=folder)
        y = extension.invert(torch.arange(4.0, device=device))  # origin
        (y * torch.ones(1, device=device, requires_grad=True)).sum().backward()
        """
    process, run = run_script(tmp_path, source, device, tmp_path)
    assert (process.returncode, only(run).kind, marks_origin(only(run))) == (3, "inf", True), process.stderr
    assert only(run).op.partition("(")[0] == ("invert_kernel" if device == "cuda" else "")


def test_memory_that_an_extension_fills_is_traced_to_its_allocation(tmp_path):
    source = """
        import ctypes
        import torch

        def extension(x):
            y = torch.empty_like(x)
            ctypes.memset(y.data_ptr(), 0xFF, y.nbytes)
            return y

        y = extension(torch.ones(4))
        (y * torch.ones(1, requires_grad=True)).sum().backward()
        """
    _, run = run_script(tmp_path, source)
    assert (only(run).kind, only(run).source.function) == ("bad_input", "extension")
