"""The tape never uses what the program has given up, and gives its own memory back."""

import gc
import io
import subprocess
import weakref

import numpy as np
import pytest
import torch
from support import ask, descend, gaps, leaf, only, run_script
from torch import nn

pytestmark = pytest.mark.also_watched
# `watch` would otherwise trace the first step, and so not rerun it.
STOP = {"run": [], "watch": ["--on-incident", "stop", "--history-every", "0"]}


def test_a_scripted_module_on_the_meta_device_loads(trace):
    file = io.BytesIO()
    torch.jit._serialization.save(torch.jit._script.script(nn.Linear(2, 3, device="meta")), file)
    with trace():
        assert torch.jit._serialization.load(io.BytesIO(file.getvalue())).weight.is_meta


@pytest.mark.parametrize(
    "empty_cache", [torch.cuda.empty_cache, torch.cuda.memory.empty_cache, torch.accelerator.empty_cache]
)
@pytest.mark.run_only
def test_a_storage_outlives_its_tensor_until_the_cache_is_emptied(trace, gpu, empty_cache):
    with trace():
        storage = weakref.ref((torch.randn(3, device=gpu) + 1).untyped_storage())
        gc.collect()
        assert storage() is not None
        empty_cache()
        assert storage() is None


@pytest.mark.run_only
def test_a_storage_outlives_its_tensor_until_the_block_ends(trace):
    with trace():
        storage = weakref.ref((torch.randn(3) + 1).untyped_storage())
        assert storage() is not None
    assert storage() is None


@pytest.mark.run_only
def test_jit_trace_takes_a_held_tensor_for_an_aliased_one(trace):
    def copies_out_of_place():
        graph, _ = torch.jit._get_trace_graph(
            lambda x: torch.zeros(4).copy_(x), (torch.ones(4, requires_grad=True),), _force_outplace=True
        )
        return "expand_as" in str(graph)

    with trace():
        assert not copies_out_of_place()
    assert copies_out_of_place()


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_a_job_that_fits_a_limit_on_the_hosts_memory_fits_it_traced(tmp_path, limit, field):
    source = f"""
        import resource
        import torch

        torch.set_num_threads(1)
        x = torch.ones(10 << 20).tanh()
        for _ in range(10):
            x = x.tanh()
        used = int(open("/proc/self/statm").read().split()[{field}]) * resource.getpagesize()
        held = 300 << 20
        resource.setrlimit(resource.{limit}, (used + (100 << 20),) * 2)
        print(torch.ones((held + (50 << 20)) // 4).numel() > 0)
        for _ in range(30):
            x = x.tanh()
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, process.stdout) == (0, "True\n"), process.stderr
    assert "given back" in gaps(run)


@pytest.mark.parametrize("source", ["numpy", "load"])
def test_reading_rows_of_borrowed_data_copies_none_of_the_rest(trace, source):
    file = io.BytesIO()
    torch.save(torch.ones(6000, 64), file)
    data = torch.load(io.BytesIO(file.getvalue())) if source == "load" else torch.from_numpy(np.ones((6000, 64)))
    with trace() as result:
        for _ in range(100):
            data[torch.randint(6000, (32,))].sum()
    coverage = result.run.raw["coverage"]
    assert coverage["copied_bytes"] + coverage["scanned_bytes"] < data.nbytes


def test_large_weights_at_an_odd_address_are_scanned_and_replayed(trace, tmp_path):
    values = np.ones(5 << 20, np.float32)
    values[5] = np.nan
    model = nn.Linear(1 << 13, 640, bias=False)
    odd = torch.frombuffer(bytearray(bytes(2) + values.tobytes()), dtype=torch.float32, offset=2)
    model.weight = nn.Parameter(odd.view(640, -1))
    with trace() as result:
        model(torch.ones(2, 1 << 13)).sum().backward()
    assert (only(result).kind, only(result).raw["element"]["bad"]) == ("bad_input", 1)
    assert gaps(result.run) == ""
    assert ask("replay", tmp_path)["reproduced"]


def test_a_memmap_that_is_closed_under_its_tensor_is_not_read(trace, tmp_path, verb):
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=5 << 20)
    data = torch.from_numpy(mapped)
    with trace() as result:
        logs = data.log()
        mapped._mmap.close()
        (logs * leaf(1.0, device="cpu")).sum().backward()
    if verb == "watch":
        assert only(result).kind == "unlocated"
    else:
        assert (only(result).op, only(result).raw["slice"]["inputs_lost"]) == ("aten::log", True)


def test_an_update_of_a_few_rows_costs_those_rows_and_is_still_checked(trace, device):
    table = nn.Embedding(1 << 14, 64, sparse=True, device=device)
    optimizer = torch.optim.SGD(table.parameters(), lr=1.0)
    with trace() as result:
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 1e38 if step == 19 else 1.0
            descend(table(torch.randint(1 << 14, (8,), device=device)).sum() * 10, optimizer)
    assert (only(result).step, only(result).raw["damage"]["type"]) == (19, "parameter")
    assert result.run.raw["coverage"]["scanned_bytes"] < 3 * table.weight.nbytes


@pytest.mark.run_only
def test_long_inference_gets_the_short_cuts(trace, device):
    def scanned(ops):
        x = torch.ones(256, device=device)
        with trace(history_every=None) as result:
            for _ in range(ops):
                x = x * 1
        return result.run.raw["coverage"]["scanned_bytes"] // x.nbytes

    assert scanned(10_000) >= 10_000
    assert scanned(40_000) < 21_000


def compiled(folder, source):
    library = folder / "allocator.so"
    subprocess.run(["gcc", "-x", "c", "-", "-shared", "-fPIC", "-o", library], input=source.encode(), check=True)
    return library


OVERFLOW_AT_STEP_5 = """
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        loss = (model(torch.randn(8, 64, device="cuda")) * (1e4 if step == 5 else 1)).exp().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
DRIVER = """
    #include <dlfcn.h>
    #include <stddef.h>
    typedef unsigned long long u64;
    #define CALL(name, ...) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__)
    """


@pytest.mark.parametrize("allocator", ["pluggable", "backend:cudaMallocAsync", "expandable_segments:True"])
def test_traces_and_captures_under_another_allocator(tmp_path, gpu, verb, allocator):
    plain = """
        // Autograd's thread has no context until its first launch.
        void enter(int device) { void* c; CALL(cuDevicePrimaryCtxRetain, &c, device); CALL(cuCtxSetCurrent, c); }
        void* get(size_t n, int device, void* stream) {
          u64 p = 0; enter(device); if (n) CALL(cuMemAlloc_v2, &p, n); return (void*)p;
        }
        void put(void* p, size_t n, int device, void* stream) { CALL(cuCtxSynchronize); CALL(cuMemFree_v2, p); }
        """
    source = """
    import os
    import sys

    if sys.argv[1] != "pluggable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = sys.argv[1]
    import torch

    if sys.argv[1] == "pluggable":
        torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(sys.argv[2], "get", "put"))
        torch.cuda.synchronize()
    """
    library = compiled(tmp_path, DRIVER + plain)
    process, run = run_script(tmp_path, source + OVERFLOW_AT_STEP_5, allocator, library, verb=verb, flags=STOP[verb])
    assert (process.returncode, only(run).op, only(run).step) == (3, "aten::exp", 5), process.stderr
    assert gaps(run) == ""
    assert ask("replay", tmp_path / "out")["reproduced"]


@pytest.mark.parametrize("history_every", [0, 1])
def test_a_pool_that_is_unmapped_under_its_tensors_is_not_read_late(tmp_path, gpu, verb, history_every):
    unmappable = """
        static u64 base, handle, size;
        int wake(void) {
          struct { int type, handles, where, id; void* meta; u64 flags; } property = {1, 0, 1, 0, 0, 0};
          struct { int where, id, flags; } access = {1, 0, 3};
          return CALL(cuMemCreate, &handle, size, &property, 0ULL) || CALL(cuMemMap, base, size, 0ULL, handle, 0ULL) ||
                 CALL(cuMemSetAccess, base, size, &access, 1ULL);
        }
        int nap(void) { return CALL(cuMemUnmap, base, size) || CALL(cuMemRelease, handle); }
        void* get(size_t n, int device, void* stream) {
          size = n;
          return CALL(cuMemAddressReserve, &base, size, 0ULL, 0ULL, 0ULL) || wake() ? 0 : (void*)base;
        }
        void put(void* p, size_t n, int device, void* stream) {}
        """
    source = """
        import ctypes
        import os
        import sys
        import torch

        x = torch.randn(256, 256, device="cuda")
        allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "get", "put")
        pool = torch.cuda.MemPool(allocator.allocator())
        with torch.cuda.use_mem_pool(pool):
            cache = torch.empty(16 << 20, device="cuda")
        library = ctypes.CDLL(sys.argv[1])
        for _ in range(3):
            torch.zeros(16 << 20, out=cache)
            torch.cuda.synchronize()
            assert library.nap() == 0
            torch.cuda.empty_cache()
            for _ in range(300):
                x.tanh()
            torch.cuda.synchronize()
            assert library.wake() == 0
        zero = cache.zero_()[:4].sum()
        torch.cuda.synchronize()
        assert library.nap() == 0
        (zero.log() * torch.ones(1, device="cuda", requires_grad=True)).backward()
        print(x.tanh().isfinite().all().item(), flush=True)
        os._exit(0)
        """
    library = compiled(tmp_path, DRIVER + unmappable)
    flags = ["--keep-going", "--history-every", history_every]
    process, run = run_script(tmp_path, source, library, verb=verb, flags=flags)
    assert (process.returncode, process.stdout) == ({"run": 3, "watch": 0}[verb], "True\n"), process.stderr
    if verb == "watch" and not history_every:
        assert only(run).kind == "unlocated"
    else:
        assert (only(run).op, gaps(run)) == ("aten::log", "")
        assert run.raw["coverage"]["scanned_bytes"] >= 3 * (64 << 20)


def test_an_op_on_a_stream_that_its_owner_then_destroys_is_still_blamed(tmp_path, gpu, verb):
    source = """
        import ctypes
        import torch

        x = torch.full((256, 256), 300.0, device="cuda").half()
        torch.cuda.synchronize()
        driver = ctypes.CDLL("libcuda.so.1")
        ctypes.CDLL(None).mallopt(-6, 0xA5)  # M_PERTURB: freed memory is overwritten at once.
        for round in range(20):
            handle = ctypes.c_void_p()
            assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
            stream = torch.cuda.ExternalStream(handle.value)
            with torch.cuda.stream(stream):
                y = x * x if round == 19 else x.tanh().add_(1)
                assert torch.cuda.current_stream() == stream
            torch.cuda.synchronize()
            assert driver.cuStreamDestroy_v2(handle) == 0
            for _ in range(300):
                x.tanh()
        (y * torch.ones(1, device="cuda", requires_grad=True)).sum().backward()
        """
    process, run = run_script(tmp_path, source, verb=verb, flags=STOP[verb])
    assert (process.returncode, only(run).kind, only(run).op) == (3, "overflow", "aten::mul"), process.stderr
    assert gaps(run) == ""
