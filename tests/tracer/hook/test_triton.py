"""Hand-written Triton kernels are traced as ops. On the host, HostKernel stands in for one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from nanhound import _native, _session
from nanhound._triton_writes import written_pointers
from support import ask, command, descend, gist, marks_origin, only, same_bits
from torch import nn

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.also_watched


@triton.jit
def add_root(source, target, count: tl.constexpr, accumulates: tl.constexpr):
    at = tl.program_id(0) * count + tl.arange(0, count)
    root = tl.sqrt(tl.load(source + at))
    if accumulates:
        root += tl.load(target + at)
    tl.store(target + at, root)


def ttir_of(kernel, **constants):
    """It needs no GPU."""
    signature = {name: "constexpr" if name in constants else "*fp32" for name in kernel.arg_names}
    signature |= {name: "i32" for name in signature if name == "n"}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ttir"]


class HostKernel:
    __name__, arg_names, params, pre_run_hooks = "add_root", add_root.arg_names, (), ()
    is_hooked = False

    def run(self, *args, grid, warmup, **kwargs):
        given = SimpleNamespace(**dict(zip(self.arg_names, args, strict=False)), **kwargs)
        if not warmup:
            were_hidden = _native.tracer().hide_ops(True)
            source, target = (t.detach().view(-1)[: grid[0] * given.count] for t in (given.source, given.target))
            target.data.copy_(source.sqrt() + (target if given.accumulates else 0))
            _native.tracer().hide_ops(were_hidden)
        return SimpleNamespace(hash="", asm={"ttir": ttir_of(add_root, count=8, accumulates=True)})


@pytest.fixture
def launch(device):
    kernel = add_root if device == "cuda" else HostKernel()

    def launch(source, target, rows, accumulates=False):
        if device == "cpu" and _session._state.hooks and not HostKernel.is_hooked:
            _session._state.hooks.triton_launches.hook(HostKernel)
            HostKernel.is_hooked = True
        grid = (lambda _: (rows,)) if device == "cuda" else (rows,)
        kernel.run(source, target, 8, accumulates=accumulates, grid=grid, warmup=False)  # origin
        return target

    return launch


class Root(nn.Module):
    def __init__(self, launch):
        super().__init__()
        self.launch = launch

    def forward(self, x):
        return self.launch(x * 2, torch.empty_like(x), len(x))


def train(launch, device, spoil):
    torch.manual_seed(0)
    model = nn.Sequential(Root(launch), nn.Linear(8, 1)).to(device)
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(4, 8, device=device)
    for step in range(4):
        x = torch.ones(4, 8, device=device)
        launch(x, total, 2, accumulates=True)
        descend(model(spoil(x) if step == 2 else x).mean(), optimizer)
    return total


def test_the_kernel_is_named_with_its_line_and_its_inputs(trace, launch, device, tmp_path):
    with trace() as result:
        train(launch, device, lambda x: x - 3)
    found = only(result)
    assert (gist(found), found.module) == (("incident", "nan", "add_root", "forward", 2), "0")
    assert marks_origin(found)
    assert [tensor.unique().tolist() for tensor in found.inputs().values()] == [[-4.0]]
    assert "export" in command("replay", tmp_path).stderr
    assert command("export", "-o", tmp_path / "report", tmp_path).returncode == 0
    assert sorted(path.name for path in (tmp_path / "report").iterdir()) == [
        "inputs.safetensors",
        "outputs.safetensors",
    ]


def test_a_value_that_it_only_passes_on_keeps_its_origin(trace, launch, device):
    with trace() as result:
        train(launch, device, lambda x: (x - 3).log())
    assert gist(only(result)) == ("incident", "nan", "aten::log", "forward", 2)
    assert ask("replay", result.path)["reproduced"]


def test_a_rerun_leaves_what_it_wrote_alone(watch, launch, device):
    with watch() as result:
        total = train(launch, device, lambda x: x - 3)
    assert result.run.raw["reruns"] == 1
    assert total[:, 0].tolist() == [4, 4, 0, 0]


def test_what_it_does_not_write_of_a_tensor_stays(trace, launch, device):
    with trace() as result:
        half_bad = torch.arange(16.0, 0, -1, device=device).sub(9).log()
        filled = launch(torch.ones(8, device=device), half_bad, 1)
        (filled * torch.ones(1, device=device, requires_grad=True)).sum().backward()
    assert only(result).op == "aten::log"


def test_the_memory_that_it_fills_may_have_held_anything(trace, launch, device):
    with trace() as result, contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)  # Then `empty` gives NaN.
        train(launch, device, lambda x: x - 3)
    assert only(result).op == "add_root"


def test_one_inside_a_compiled_graph_is_named_and_its_result_stays(trace, gpu):
    @torch.compile(fullgraph=True)
    def accumulate(x, total):
        add_root[(1,)](x - 3, total, 8, accumulates=True)
        return total * 2

    torch.compiler.reset()
    total = torch.ones(8, device=gpu)
    with trace(keep_going=True) as result:
        doubled = accumulate(torch.tensor([7.0] * 7 + [0.0], device=gpu), total)
        (doubled * torch.ones(1, device=gpu, requires_grad=True)).sum().backward()
    assert (only(result).op, total[:7].tolist()) == ("add_root", [3] * 7), only(result).report()


def test_autotuning_is_not_traced_and_gives_the_same_result(trace, gpu):
    def run():
        configs = [triton.Config({"count": count}) for count in (8, 16)]
        tuned = triton.autotune(configs, key=[], restore_value=["target"])(add_root)
        x, total = torch.arange(64.0, device=gpu), torch.ones(64, device=gpu)
        tuned[lambda meta: (64 // meta["count"],)](x, total, accumulates=True)
        return total

    with trace() as result:
        total = run()
    assert (result.findings, result.run.coverage.ops < 20) == ((), True)
    assert same_bits(total, run())


@triton.jit
def loop_over_pointers(a, b, c, n):
    at = tl.arange(0, 16)
    source, target = a + at, c + at
    for _ in range(n):
        tl.store(target, tl.load(source) * tl.load(b + at))
        source += 16
        target += 16


@triton.jit
def swap_buffers(a, b, c, n):
    source, target = a, b
    for _ in range(n):
        tl.store(target, tl.load(source) + tl.load(c))
        source, target = target, source


@triton.jit
def choose_target(a, b, c, n):
    if n > 3:
        target = a + tl.load(c).to(tl.int32)
        tl.debug_barrier()
    else:
        target = b
    tl.atomic_add(target, tl.load(c))


@triton.jit
def write_a_block(a, b, c, n):
    source = tl.make_block_ptr(a, (n,), (1,), (0,), (16,), (0,))
    target = tl.advance(tl.make_block_ptr(b, (n,), (1,), (0,), (16,), (0,)), (16,))
    tl.store(target, tl.load(source, boundary_check=(0,)) + tl.load(c), boundary_check=(0,))


@triton.jit
def write_through_an_address(a, b, c, n):
    tl.store(tl.load(a).to(tl.int64).to(tl.pointer_type(tl.float32)), tl.load(b) + tl.load(c) + n)


@pytest.mark.parametrize(
    ("kernel", "written"),
    [
        (loop_over_pointers, [False, False, True]),
        (swap_buffers, [True, True, False]),
        (choose_target, [True, True, False]),
        (write_a_block, [False, True, False]),
        (write_through_an_address, None),
    ],
)
def test_finds_the_arguments_that_a_kernel_writes(kernel, written):
    try:
        ttir = ttir_of(kernel)
    except triton.CompilationError as error:
        if not isinstance(error.__cause__, NotImplementedError):
            raise
        pytest.skip(f"this Triton does not have it: {error.__cause__}")
    assert written_pointers(ttir) == written
