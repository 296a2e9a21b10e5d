"""nanhound's Python hooks run none of the program's code, never raise, and cost in proportion to the job."""

import collections
import contextlib
import dataclasses
import gc
import signal
import subprocess
import sys
import types
import weakref

import nanhound
import pytest
import torch
from nanhound import _names, _native, _patching
from support import descend, gaps, only, traced
from torch import nn

SPIED = ("__repr__", "__hash__", "__eq__", "__bool__", "__len__", "__iter__", "__getitem__", "__getattribute__")


def spy(base, calls, *more):
    """A subclass that notes each call of the methods that a debugger might use."""

    def noting(name):
        def method(self, *args, **kwargs):
            calls.append((base.__name__, name, args[0] if name == "__getattribute__" else None))
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(base.__name__, (base,), {name: noting(name) for name in (*SPIED, *more) if hasattr(base, name)})


def infer_and_train(calls):
    class Noted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            calls.append(("Tensor", function.__name__))
            return super().__torch_function__(function, kinds, args, kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            calls.append(("Mode", function.__name__))
            return function(*args, **(kwargs or {}))

    def generate():
        calls.append("generator")
        yield

    containers = [spy(base, calls, "values", "items") for base in (dict, collections.UserDict)]

    class Model(spy(nn.Linear, calls, "named_modules", "named_parameters", "named_buffers", "named_children")):
        def forward(self, x):
            self.mean = x.mean().as_subclass(Noted)
            y = super().forward(x).as_subclass(Noted)
            return y, spy(list, calls)([y]), [kind(y=y) for kind in containers], generate()

    class Wrapper:
        def __init__(self, optimizer):
            self.optimizer = optimizer
            self.step = optimizer.step

        @property
        def param_groups(self):
            calls.append("param_groups")
            return self.optimizer.param_groups

    model = Model(2, 2)
    model.register_buffer("mean", torch.zeros(()))
    optimizer = spy(torch.optim.Adam, calls)(model.parameters())
    scaler = spy(torch.amp.GradScaler, calls, "is_enabled")("cpu")
    with Mode():
        for _ in range(2):
            scaler.scale(model(torch.ones(2))[0].sum()).backward()
            scaler.step(Wrapper(optimizer))
            scaler.update()


@pytest.mark.parametrize("tool", [nanhound.trace, nanhound.watch])
def test_the_programs_own_methods_are_called_exactly_as_without_nanhound(tmp_path, tool):
    infer_and_train([])
    bare, watched = [], []
    infer_and_train(bare)
    with tool(tmp_path) as block:
        infer_and_train(watched)
    assert (block.run.raw["steps"], gaps(block.run)) == (2, "")
    assert collections.Counter(watched) == collections.Counter(bare)


@pytest.mark.parametrize("container", [tuple, collections.UserDict, collections.OrderedDict])
def test_an_unhashable_module_is_named_and_its_output_checked(tmp_path, container):
    @dataclasses.dataclass
    class Log(nn.Module):
        shift: float

        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return container([("y", (x + self.shift).log())])

    with traced(tmp_path) as block:
        nn.Sequential(Log(-2.0))(torch.ones(2))
    assert (only(block).op, only(block).module, only(block).raw["damage"]["type"]) == (
        "aten::log",
        "0",
        "module_output",
    )


def calls_backward(x):
    torch.autograd.backward([x.sum()])
    return x


def test_fx_and_torchscript_work_as_before(tmp_path):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    with nanhound.trace(tmp_path) as block:
        torch.fx.symbolic_trace(Average())
        assert torch.jit._script.script(calls_backward)(torch.ones(2, requires_grad=True)).grad.tolist() == [1, 1]
        torch.jit._script.script(nn.Sequential(nn.BatchNorm1d(2)))(torch.randn(3, 2))
    assert gaps(block.run) == ""


@pytest.mark.parametrize("tool", [nanhound.trace, nanhound.watch])
def test_a_hook_that_fails_is_counted_and_the_program_goes_on(tmp_path, monkeypatch, tool):
    monkeypatch.setattr(_names.Names, "learn", lambda *_: 1 / 0)
    with tool(tmp_path) as block:
        assert [nn.ReLU()(torch.ones(1)).item() for _ in range(3)] == [1, 1, 1]
    (gap,) = block.run.coverage.unchecked
    assert (gap.count, "hooks that failed" in gap.what, "ZeroDivisionError" in gap.remedy) == (3, True, True)


@pytest.mark.parametrize("fails", ["before", "after", "in finally"])
@pytest.mark.parametrize("divisor", [2, 0])
def test_a_wrapped_function_runs_once_whenever_its_hook_fails(fails, divisor):
    calls = []
    owner = types.SimpleNamespace(divide=lambda x: calls.append(x) or 6 // x)

    @_patching.wrap(owner, "divide")
    def hook(original, x):
        if fails == "before":
            raise KeyError
        try:
            original(x)
        finally:
            if fails == "in finally":
                raise KeyError
        raise KeyError

    if divisor:
        assert owner.divide(divisor) == 3
    else:
        pytest.raises(ZeroDivisionError, owner.divide, divisor)
    assert calls == [divisor]


def test_the_tracer_takes_tensors_of_any_class_and_refuses_what_else_it_is_given(tmp_path):
    class Subclass(torch.Tensor):
        pass

    signature_of = _native.tracer().signature_of
    bad = torch.tensor([torch.nan])
    tensors = [bad, nn.Parameter(bad), bad.as_subclass(Subclass), torch.ones(1)]
    with nanhound.trace(tmp_path):
        assert [signature_of([tensor]) != 0 for tensor in tensors] == [True, True, True, False]
        for arguments in ([[bad, 1]], [], [[bad], [bad]]):
            with pytest.raises(TypeError):
                signature_of(*arguments)


def test_what_a_signal_handler_raises_in_a_hook_reaches_the_program():
    def time_out(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        pytest.raises(TimeoutError, _patching.guarded(lambda: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_parameter_that_is_replaced_or_added_later_has_its_name(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)))
    with traced(tmp_path) as block:
        model(torch.ones(2))
        model[0].append(nn.Linear(2, 1))
        model(torch.ones(2))
        model[0][1].bias = nn.Parameter(torch.full((1,), -3e38))
        descend(model(torch.ones(2)).sum(), torch.optim.SGD([model[0][1].bias], lr=3e38))
    assert only(block).raw["damage"]["name"] == "0.1.bias"


def many_models(count):
    models = [nn.Linear(2, 2) for _ in range(count)]
    for model in models:
        descend(model(torch.ones(2)).sum(), torch.optim.SGD(model.parameters()))


def growing_model(count):
    clients = nn.ModuleList()
    for _ in range(count):
        clients.append(nn.Linear(2, 2))[-1](torch.ones(2))


def an_optimizer_for_each_parameter(count):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(count)))
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    model(torch.ones(1)).backward()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("job", [many_models, growing_model, an_optimizer_for_each_parameter])
def test_ten_times_the_job_looks_at_about_ten_times_as_many_tensors(tmp_path, monkeypatch, job):
    looks = []
    watch = _native.tracer().watch
    monkeypatch.setattr(_native.tracer(), "watch", lambda *arguments: looks.append(1) or watch(*arguments))
    counts = []
    for size in (30, 300):
        looks.clear()
        with nanhound.trace(tmp_path):
            job(size)
        counts.append(len(looks))
    assert 0 < counts[1] < 15 * counts[0]


def test_modules_nest_about_as_deeply_as_without_it(tmp_path):
    program = """
import sys, torch, nanhound
class Nested(torch.nn.Module):
    def forward(self, depth):
        try:
            return self(depth + 1)
        except RecursionError:
            return depth
bare = Nested()(0)
with nanhound.trace(sys.argv[1]):
    print(bare - Nested()(0))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert int(done.stdout) <= 1


def test_a_module_that_raises_is_left(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU())
    with traced(tmp_path) as result:
        with pytest.raises(TypeError):
            model[0][0]()
        torch.ones(1, requires_grad=True).neg().log().backward()
    assert only(result).module == ""


@pytest.mark.parametrize("ending", ["incident", "own error", "interruption"])
@pytest.mark.parametrize("block", [nanhound.trace, lambda folder: nanhound.watch(folder, on_incident="stop")])
def test_what_ends_a_block_keeps_none_of_the_programs_objects(tmp_path, block, ending):
    weight = torch.ones(2, requires_grad=True)
    optimizer, batches = torch.optim.SGD([weight]), []

    def step():
        batch = torch.full([2], 2.0 if ending == "incident" else 0.0)
        batches.append(weakref.ref(batch))
        if ending == "interruption":
            _native.tracer().interruption = KeyboardInterrupt()
        descend((weight - batch).log().sum(), optimizer)
        raise KeyError

    expected = {"incident": nanhound.Incident, "own error": KeyError, "interruption": KeyboardInterrupt}[ending]
    gc.disable()
    try:
        with contextlib.suppress(expected), block(tmp_path):
            step()
        assert batches[0]() is None
    finally:
        gc.enable()
