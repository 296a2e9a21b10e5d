"""The hook sees every op, and changes nothing that a program can ask the dispatcher."""

import _thread
import subprocess
import threading

import pytest
import torch
from support import leaf, marks_origin, only, run_script
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode


def overflow(device):
    x = leaf(300.0, device=device)
    (x * x).sum().backward()  # origin


def test_sees_a_thread_that_is_older_than_the_tracer_and_not_of_threading(trace, device):
    go, done = threading.Event(), threading.Event()
    x = torch.full((4,), 300.0, device=device).half()
    results = []
    _thread.start_new_thread(lambda: (go.wait(), results.append(x * x), done.set()), ())
    with trace() as result:
        go.set()
        done.wait()
        (results[0] * leaf(1.0, device=device)).sum().backward()
    assert (only(result).kind, only(result).op) == ("overflow", "aten::mul")


def test_sees_autocasts_casts(trace, device):
    with trace() as result, torch.autocast(device, torch.float16):
        (leaf([1e5], device=device, dtype=torch.float32) @ torch.ones(1, 1, device=device)).sum().backward()
    assert (only(result).kind, only(result).op) == ("overflow", "aten::_to_copy")


def test_sees_ops_in_inference_mode(trace, device):
    with trace(stop_at="first") as result, torch.inference_mode():
        torch.nn.functional.linear(*[torch.full((1, 1), 300.0, device=device).half()] * 2)
    assert only(result).op == "aten::mm"


def test_sees_a_custom_op_that_is_registered_later_and_lets_its_library_go(trace, device):
    with trace() as result:
        library = torch.library.Library("late", "FRAGMENT")
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", lambda x: x * x, device.upper())
        square = torch.ops.late.square(torch.full((4,), 300.0, device=device).half())
        library._destroy()
        (square * leaf(1.0, device=device)).sum().backward()
    assert only(result).op == "late::square"
    assert "late::square" not in torch._C._dispatch_get_all_op_names()


def test_sees_the_plain_tensors_of_a_subclass(trace, device):
    with trace(stop_at="first") as result:
        pair = TwoTensor(*[torch.full((2, 2), value, device=device).half() for value in (1.0, 300.0)])
        pair @ pair
    assert (only(result).kind, only(result).op) == ("overflow", "aten::mm")


def test_sees_ops_under_a_mode_and_raises_nothing_into_it(trace, device):
    caught = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            try:
                return op(*args, **(kwargs or {}))
            except RuntimeError as error:
                caught.append(error)
                raise

    with trace() as result, Mode():
        overflow(device)
        for _ in range(100):
            torch.ones(1, device=device)
    assert marks_origin(only(result))
    assert caught == []


def test_leaves_the_threads_dispatch_keys_alone(tmp_path):
    source = "import torch; torch.ones(1); print(torch._C._dispatch_tls_local_include_set())"
    process, run = run_script(tmp_path, source)
    assert process.stdout == "DispatchKeySet(BackendSelect, ADInplaceOrView)\n"
    assert run.coverage.ops > 0
    assert "Overriding" not in process.stderr


def test_an_op_that_compares_its_arguments_addresses_still_refuses_to_broadcast(trace, device):
    ones = [torch.ones(size, device=device) for size in (1, 2, 3)]
    with pytest.raises(RuntimeError) as expected:
        ones[0].addr_(*ones[1:])
    with trace(), pytest.raises(RuntimeError) as found:
        ones[0].addr_(*ones[1:])
    assert str(found.value) == str(expected.value)


TORCHBIND = r"""
#include <ATen/core/Tensor.h>
#include <torch/custom_class.h>
#include <torch/library.h>
struct Gain : torch::CustomClassHolder {
  std::tuple<std::tuple<std::string, int64_t>> flatten() { return {{"k", 3}}; }
};
at::Tensor apply(c10::intrusive_ptr<Gain>, const at::Tensor& x) { return x.mul(3); }
TORCH_LIBRARY(bound, m) {
  m.class_<Gain>("Gain").def(torch::init<>()).def("__obj_flatten__", &Gain::flatten);
  m.def("apply(__torch__.torch.classes.bound.Gain gain, Tensor x) -> Tensor");
  m.impl("apply", c10::DispatchKey::CPU, apply);
}
"""


def test_ops_that_dispatch_in_python_still_export(tmp_path):
    root, library = torch.__path__[0], tmp_path / "bound.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", "-x", "c++", "-", "-o", library, *flags], input=TORCHBIND.encode(), check=True)
    source = """
        import sys
        import torch

        torch.ops.load_library(sys.argv[1])
        torch.library.register_fake("bound::apply")(lambda gain, x: torch.empty_like(x))

        @torch._library.register_fake_class("bound::Gain")
        class FakeGain:
            @classmethod
            def __obj_unflatten__(cls, flat):
                return cls()

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.classes.bound.Gain()

            def forward(self, x):
                y = torch.ops.bound.apply(self.gain, x)
                return torch.cond(x.sum() > 0, lambda y: y.abs(), lambda y: y.neg(), [y])

        print(torch.export.export(Model(), (torch.ones(1),)).module()(torch.ones(1)).item())
        """
    process, run = run_script(tmp_path, source, library)
    assert (process.returncode, process.stdout) == (0, "3.0\n"), process.stderr
    assert run.coverage.ops > 0
