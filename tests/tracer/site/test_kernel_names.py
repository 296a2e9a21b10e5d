"""A kernel launched outside any op is named rightly or not at all, however it was launched."""

import pytest
from support import marks_origin, only, run_script

DRIVER = '''
import ctypes

import torch

PTX = """.version 8.0
.target sm_75
.address_size 64
.visible .entry NAME(.param .u32 unused, .param .u64 p) {
  .reg .b64 a; .reg .b32 v;
  ld.param.u64 a, [p]; cvta.to.global.u64 a, a; mov.b32 v, BITS; st.global.b32 [a], v; ret;
}
"""
ONE, NAN = "0x3f800000", "0x7fc00000"
SHAPE = (1, 1, 1, 1, 1, 1, 0)  # The grid, the block and the shared memory.
weight = torch.ones(64, device="cuda", requires_grad=True)
out = torch.zeros(64, device="cuda")
cuda = ctypes.CDLL("libcuda.so.1")


class Parameters(ctypes.Structure):
    _fields_ = [("unused", ctypes.c_uint32), ("p", ctypes.c_void_p)]


def call(name, *arguments):
    status = getattr(cuda, name)(*arguments)
    assert status == 0, (name, status)


def load(name, bits):
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), PTX.replace("NAME", name).replace("BITS", bits).encode())
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    return module, function


packed = Parameters(0, out.data_ptr())
each = (ctypes.c_void_p * 2)(ctypes.addressof(packed), ctypes.addressof(packed) + Parameters.p.offset)
size = ctypes.c_size_t(ctypes.sizeof(packed))
extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
# A CUlaunchConfig: the shape, then a null stream and no attributes.
config = (ctypes.c_uint64 * 7)()
ctypes.memmove(config, (ctypes.c_uint32 * 7)(*SHAPE), 28)
'''
READ = """
torch.cuda.synchronize()
(out * weight).sum().backward()
torch.cuda.synchronize()
"""
BOTH_KERNELS = """
honest, guilty = load("honest_kernel", ONE)[1], load("guilty_kernel", NAN)[1]
"""
LAUNCH_HONEST = """
call("cuLaunchKernel", honest, *SHAPE, None, each, None)
torch.cuda.synchronize()
"""


def finding_of(folder, *parts):
    process, run = run_script(folder, "\n".join([DRIVER, *parts, READ]))
    assert process.returncode == 3, process.stderr
    return only(run)


@pytest.mark.parametrize(
    "launch",
    [
        '"cuLaunchKernel", guilty, *SHAPE, None, None, extra',
        '"cuLaunchKernel_ptsz", guilty, *SHAPE, None, each, None',
        '"cuLaunchKernelEx", config, guilty, each, None',
        '"cuLaunchKernelEx", config, guilty, None, extra',
        '"cuLaunchCooperativeKernel", guilty, *SHAPE, None, each',
        '"cuLaunchCooperativeKernel_ptsz", guilty, *SHAPE, None, each',
    ],
)
def test_each_entry_point_names_its_kernel_and_line(tmp_path, gpu, launch):
    finding = finding_of(tmp_path, BOTH_KERNELS, LAUNCH_HONEST, f"call({launch})")
    assert (finding.op, finding.source.function) == ("guilty_kernel", "call")


def test_a_graph_launch_does_not_leave_the_blame_with_the_kernel_before_it(tmp_path, gpu):
    capture = """
stream, graph, runnable = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
call("cuStreamCreate", ctypes.byref(stream), 1)
call("cuStreamBeginCapture_v2", stream, 2)
call("cuLaunchKernel", guilty, *SHAPE, stream, each, None)
call("cuStreamEndCapture", stream, ctypes.byref(graph))
call("cuGraphInstantiateWithFlags", ctypes.byref(runnable), graph, ctypes.c_ulonglong(0))
"""
    finding = finding_of(tmp_path, BOTH_KERNELS, capture, LAUNCH_HONEST, 'call("cuGraphLaunch", runnable, stream)')
    assert (finding.kind, finding.op) == ("nan", "")


def test_a_launch_that_the_profiler_hid_does_not_leave_the_blame_with_the_kernel_before_it(tmp_path, gpu):
    profiled = """
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
    call("cuLaunchKernel", guilty, *SHAPE, None, each, None)
"""
    assert "honest" not in finding_of(tmp_path, BOTH_KERNELS, LAUNCH_HONEST, profiled).op


def test_a_kernel_is_not_named_after_one_whose_module_was_unloaded(tmp_path, gpu):
    kernels = """
for name, bits in [(f"honest_kernel_{number:02}", ONE) for number in range(40)] + [("guilty_kernel_99", NAN)]:
    module, function = load(name, bits)
    call("cuLaunchKernel", function, *SHAPE, None, each, None)
    torch.cuda.synchronize()
    call("cuModuleUnload", module)
"""
    finding = finding_of(tmp_path, kernels)
    assert finding.op == "guilty_kernel_99"
    assert 'call("cuLaunchKernel", function' in finding.report()


EXTENSION = '''
PTX = """.version 8.0
.target sm_75
.address_size 64
.visible .entry NAME(.param .u64 from, .param .u64 to) {
  .reg .b64 a, b; .reg .f32 v;
  ld.param.u64 a, [from]; ld.param.u64 b, [to]; cvta.to.global.u64 a, a; cvta.to.global.u64 b, b;
  ld.global.f32 v, [a]; sqrt.rn.f32 v, v; st.global.f32 [b], v; ret;
}
"""
kernel = load("root_kernel", "")[1]


class Root(torch.nn.Module):
    def forward(self, x):
        x = x * 2
        y = torch.empty_like(x)
        pointers = (ctypes.c_void_p * 2)(x.data_ptr(), y.data_ptr())
        each = (ctypes.c_void_p * 2)(ctypes.addressof(pointers), ctypes.addressof(pointers) + 8)
        assert cuda.cuLaunchKernel(kernel, *SHAPE, None, each, None) == 0  # origin
        return y


model = torch.nn.Sequential(Root(), torch.nn.Linear(1, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(5):
    model(torch.full((1, 1), 2.5 - step, device="cuda")).sum().backward()
    optimizer.step()
'''


@pytest.mark.parametrize("verb", ["run", "watch"])
def test_an_extensions_kernel_is_named_with_its_module_and_its_inputs(tmp_path, gpu, verb):
    _, run = run_script(tmp_path, DRIVER + EXTENSION, verb=verb)
    found = only(run)
    assert (found.op, found.module, found.step, marks_origin(found)) == ("root_kernel", "0", 3, True), found.report()
    assert {name: tensor.tolist() for name, tensor in found.inputs().items()} == {"pointer_0": [[-1]]}
