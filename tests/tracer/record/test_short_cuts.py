"""Scanning fewer bytes must not cost a finding."""

import itertools
import random
import runpy
import sys

import nanhound
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from nanhound import _native
from support import ROOT, command, descend, gist, marks_origin, only, traced
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

POISONS = (float("nan"), float("inf"), -float("inf"))
# They need cuDNN.
GPU_ONLY = {"cudnn_batch_norm", "cudnn_batch_norm_backward"}
# Their device-side assert would take this process's GPU from every later test.
# Categorical asserts too once an earlier test has used torch.compile, which turns its checks off.
ASSERTING = {
    "bf16_bin_index_rounds_up",
    "categorical_rejects_nan",
    "focal_loss_bad_index",
    "inplace_normalise_bad_index",
    "label_out_of_range",
}


def stem(op):
    return op.__name__.split(".")[0].removeprefix("_foreach_").removesuffix("_")


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        copies = tree_map(lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x, (args, kwargs or {}))
        self.seen.append((op, copies))
        return op(*args, **(kwargs or {}))


def exercise(device, dtype):
    """Calls each op that has a rule, forward and backward, in the ways that might defeat it."""

    def new(*shape):
        return (torch.rand(shape, device=device) + 0.5).to(dtype).requires_grad_()

    a, b, c, image = new(8, 8), new(8, 8), new(8), new(2, 4, 9, 10)
    statistics = [torch.ones(4, device=device) for _ in range(4)]
    results = [
        *(a.to(other) for other in (torch.half, torch.bfloat16, torch.float, torch.double, torch.float8_e4m3fn)),
        *(a.clone(), torch.cat([a, b]), torch.stack([a, b]), -a, a.abs(), a.sqrt(), a.log(), F.silu(a), F.gelu(a)),
        *(
            F.gelu(a, approximate="tanh"),
            a.tanh(),
            a.relu(),
            a.sigmoid(),
            a / b,
            a.div(b, rounding_mode="floor"),
            a.sum(),
        ),
        *(a.sum(0), a.mean(1), a.cumsum(0), a.log_softmax(0), a.log_softmax(1), a.softmax(1), a[2:5], a[3]),
        *(a + c, a.add(b, alpha=0), a - b, 1 - a, a * b, a * 0, a * (b > 9), a * new(0, 1, 1), a + new(0, 8, 8)),
        *(a.lerp(b, weight) for weight in (0, 0.1, 1)),
        *(op(a, b, c, value=value) for op in (torch.addcmul, torch.addcdiv) for value in (0, 1)),
        *(a.pow(power) for power in (-1, 0, 0.5, 2, 3, 1e-9, b)),
        *(a @ b, a[:1] @ b, a @ b[:, :1], a @ new(8, 0), torch.bmm(a[None], b[None])),
        *(torch.addmm(c, a, b, beta=beta, alpha=alpha) for beta in (0, 1) for alpha in (0, 1)),
        *(torch.baddbmm(c, a[None], b[None], beta=beta, alpha=alpha) for beta in (0, 1) for alpha in (0, 1)),
        *(torch.native_dropout(a, p, True)[0] for p in (0, 0.5, 1)),
        *(F.layer_norm(a, (8,), c, c), F.layer_norm(a.detach(), (8,), c, c), F.layer_norm(new(8, 1), (1,))),
        F.group_norm(image, 2),
        *(torch.empty_like(a).copy_(c), torch.empty(0, 8, device=device, dtype=dtype).copy_(c)),
        *torch._foreach_mul([a, b], [b, a]),
        *torch._foreach_add([new(0), a, c], 1),
    ]
    affine = torch.ones(4, device=device, dtype=torch.double if dtype == torch.double else torch.float)
    statistics = [statistic.to(affine.dtype) for statistic in statistics]
    for training, source in itertools.product((True, False), (image, image.detach())):
        weight = affine.clone().requires_grad_()
        results.append(F.batch_norm(source, *statistics[:2], weight, weight, training))
        results.append(torch.native_batch_norm(source, weight, weight, *statistics[2:], training, 0.1, 1e-5)[0])
    shapes = [
        (1, 1, 0, 1),
        (1, 2, 0, 1),
        (2, 2, 0, 1),
        (3, 1, 1, 1),
        (3, 2, 1, 1),
        (3, 2, 0, 1),
        (1, 1, 2, 1),
        (3, 2, 2, 2),
    ]
    for (kernel, *geometry), groups in itertools.product(shapes, (1, 4)):
        for source in (image, image.contiguous(memory_format=torch.channels_last)):
            results.append(F.conv2d(source, new(4, 4 // groups, kernel, kernel), new(4), *geometry, groups))
    wide = new(2, 64, 8, 8).contiguous(memory_format=torch.channels_last)
    results += [F.conv2d(wide, new(64, 64, kernel, kernel), padding=kernel // 2) for kernel in (1, 3)]
    results.append(F.conv_transpose2d(image, new(4, 4, 1, 1), padding=2))
    for result in results:
        if result.requires_grad and result.dtype.itemsize > 1:
            result.backward(torch.ones_like(result), retain_graph=True)
    one = torch.ones(1, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_([a.detach().float()], one * 0, one * 0.5)


def plantings(calls, rules):
    """Each call with one element of one argument poisoned, and the other arguments as they were or zero."""
    for op, arguments in calls:
        leaves, structure = tree_flatten(arguments)
        for index, target in enumerate(leaves):
            if stem(op) not in rules or not is_float(target) or target.dtype.itemsize == 1:
                continue
            zeroed = [torch.zeros_like(leaf) if is_float(leaf) else leaf for leaf in leaves]
            places = {0, target.numel() // 2 + 1, target.numel() - 1} & set(range(target.numel()))
            for number, (poison, place) in enumerate(itertools.product(POISONS, sorted(places))):
                poisoned = target.clone()
                poisoned[torch.unravel_index(torch.tensor(place), target.shape)] = poison
                others = zeroed if number % 2 else leaves
                fresh = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in others]
                yield op, fresh, structure, index, poisoned


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_no_pass_rule_hides_a_non_finite_argument(trace, device, dtype):
    tracer = _native.tracer()
    rules = set(tracer.pass_rule_ops().decode().split())
    with Calls() as calls:
        exercise(device, dtype)
    uses_cudnn = device == "cuda" and dtype != torch.bfloat16
    assert rules - {stem(op) for op, _ in calls.seen} <= (set() if uses_cudnn else GPU_ONLY)

    missed = []
    # These have no rule, for a reason: each can swallow an infinity.
    rules |= {"convolution", "gelu", "tanh", "sigmoid", "_softmax", "relu"}
    for name, group in itertools.groupby(sorted(calls.seen, key=lambda call: stem(call[0])), lambda c: stem(c[0])):
        planted = list(plantings(group, rules))
        if not planted:
            continue
        with trace(stop_at="first", keep_going=True, tensors=False) as result:
            for op, leaves, structure, index, poisoned in planted:
                # Nothing else reads this copy, so it is found only by a scan or through the op's result.
                leaves[index] = poisoned.clone()  # plant
                args, kwargs = tree_unflatten(leaves, structure)
                op(*args, **kwargs)
                tracer.end_step()
        found = sum(f.raw["count"] for f in result.findings if f.source.text.endswith("# plant"))
        if found != len(planted):
            missed.append(f"{name}: found {found} of {len(planted)}")
    assert missed == []


def test_short_cuts_spare_most_bytes(trace, device):
    def scanned(**options):
        x = torch.randn(64, 64, device=device)
        with trace(**options) as result:
            for _ in range(100):
                x = F.layer_norm(x @ x + 1, (64,))
        return result.run.raw["coverage"]["scanned_bytes"]

    assert scanned() < scanned(scan="every") / 10


def test_scans_that_nothing_can_spare_do_not_wait_for_the_window_to_fill(tmp_path):
    x, window_holds = torch.ones(256, 256), 256
    ops = 0
    # With prompt verdicts, so that the incident shows when the scan was queued.
    with traced(tmp_path, stop_at="first", window_bytes=window_holds * x.nbytes, history_every=0) as result:
        (x * 1e3).exp()
        while ops < 2 * window_holds:
            x = x.tanh()
            ops += 1
    assert only(result).op == "aten::exp"
    assert ops < window_holds / 4


def test_an_optimizer_step_that_fits_the_window_is_not_cut_into_batches(trace):
    parameters = [torch.nn.Parameter(torch.ones(256, 256)) for _ in range(16)]
    size = sum(parameter.nbytes for parameter in parameters)
    optimizer = torch.optim.AdamW(parameters, foreach=True)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    with trace(window_bytes=6 * size) as result:
        optimizer.step()
    # Only the new parameters have no witness, and the denominators, since x / inf is 0.
    # No traced op made the gradients, so their check before the step reads them too.
    assert result.run.raw["coverage"]["scanned_bytes"] == pytest.approx(3 * size, rel=0.01)


def story(result):
    return [
        (*gist(f), f.module, f.source, f.raw["damage"]["type"], [hop["site"]["op"] for hop in f.raw["path"]])
        for f in result.findings
    ]


def story_in_own_process(script, device, scan, folder):
    flags = ["--scan", scan, "--history-every", "0"]
    command("run", "-o", folder / scan, *flags, "--", sys.executable, script, device)
    return story(nanhound.load(folder / scan))


@pytest.mark.parametrize("script", sorted((ROOT / "tests/cases").glob("*/*.py")), ids=lambda path: path.stem)
def test_a_case_has_the_same_findings_either_way(trace, device, script, monkeypatch, tmp_path):
    if device == "cuda" and script.stem in ASSERTING:
        fast, every = (story_in_own_process(script, device, scan, tmp_path) for scan in ("fast", "every"))
        assert fast == every != []
        return
    monkeypatch.setattr(sys, "argv", [str(script), device])
    stories = []
    for scan in ("fast", "every"):
        try:
            with trace(scan=scan) as result:
                runpy.run_path(str(script), run_name="__main__")
        except (RuntimeError, IndexError):
            assert result.findings[0].kind in ("op_error", "program_error")
        finally:
            torch.use_deterministic_algorithms(False)
        stories.append(story(result))
    assert stories[0] == stories[1]
    assert bool(stories[0]) == (script.parent.name == "faulty")


class Saboteur(TorchFunctionMode):
    """Overflows one element of the result of one torch function, or of its gradient."""

    def __init__(self, victim, seed):
        super().__init__()
        self.victim, self.calls, self.random = victim, 0, random.Random(seed)

    def overflow(self, tensor):
        spike = torch.zeros(tensor.numel(), device=tensor.device)
        spike[self.random.randrange(tensor.numel())] = self.random.choice([-1e30, 1e30])
        return tensor + (spike * 1e30).view(tensor.shape).to(tensor.dtype)  # origin

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if is_float(result) and result.grad_fn is not None:
            self.calls += 1
            if self.calls == self.victim and self.random.random() < 0.5:
                return self.overflow(result)
            if self.calls == self.victim:
                result.register_hook(self.overflow)
        return result


def llama(device):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model, tokens = transformers.LlamaForCausalLM(config).to(device), torch.randint(64, (2, 8), device=device)
    return model, lambda: model(tokens, labels=tokens).loss


def resnet(device):
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 4).to(device)
    images = torch.randn(2, 3, 48, 48, device=device)
    return model, lambda: model(images).square().mean()


@pytest.mark.parametrize("build", [llama, resnet])
@pytest.mark.parametrize("seed", range(6))
def test_a_fault_at_a_random_op_is_found_the_same_either_way(trace, device, build, seed):
    with Saboteur(0, seed) as counter:
        build(device)[1]()
    victim = random.Random(seed).randint(1, counter.calls)
    stories = []
    for scan in ("fast", "every"):
        torch.manual_seed(seed)
        model, loss_of = build(device)
        optimizer = torch.optim.AdamW(model.parameters())
        with trace(scan=scan, tensors=False, window_bytes=None if seed % 2 else 8 << 20) as result:
            with Saboteur(victim, seed):
                loss = loss_of()
            descend(loss, optimizer)
        stories.append(story(result))
        assert all(map(marks_origin, result.findings)), result.findings[0].report()
    assert stories[0] == stories[1]
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        assert only(result).severity == "incident"


@pytest.mark.parametrize("last_gradient", [1.0, 1e30])
def test_an_update_is_copied_only_if_it_could_go_wrong(trace, device, last_gradient):
    weight = torch.nn.Parameter(torch.ones(1 << 20, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    with trace(window_bytes=2 << 30) as result:
        for gradient in (1.0, 1.0, last_gradient):
            descend(weight[:4].sum() * gradient, optimizer)
    # The first step overwrites the weight, and a later one its momentum too.
    copies = round(result.run.raw["coverage"]["copied_bytes"] / weight.nbytes)
    assert (result.findings, copies) == ((), 1 if last_gradient == 1 else 3)


def test_under_a_scaler_too_an_update_that_cannot_go_wrong_is_not_copied(trace, device):
    weight = torch.nn.Parameter(torch.ones(1 << 20, device=device))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1, momentum=0.9), torch.amp.GradScaler(device)
    with trace() as result:
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(weight[:4].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    # Each gradient as it is unscaled, and the weight in the first step.
    assert (result.findings, round(result.run.raw["coverage"]["copied_bytes"] / weight.nbytes)) == ((), 5 + 1)
