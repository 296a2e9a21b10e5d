"""What docs/guarantees.md says that a program can notice. tests/tracer/record/test_memory.py has the held storages."""

import ctypes
import pickle
import traceback

import pytest
import torch
from support import new_cuda_graph, only, run_script
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef


def test_a_traceback_has_one_more_frame_for_each_module_call(trace):
    class Failing(nn.Module):
        def forward(self):
            raise KeyError

    class Outer(nn.Module):
        def forward(self):
            return Failing()()

    with trace():
        torch.ones(1)
        with pytest.raises(KeyError) as caught:
            Outer()()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert sum("/nanhound/_" in file for file in files) == 2


def fail(*_):
    raise KeyError


@pytest.mark.parametrize(
    "call",
    [
        lambda: next(iter(torch.utils.data.DataLoader([1], collate_fn=fail))),
        lambda: torch.ones(1, requires_grad=True).numpy(),
        lambda: torch.ones(1, device="meta").tolist(),
        lambda: torch.optim.SGD([torch.ones(1)]).step(fail),
    ],
    ids=["batch", "numpy", "tolist", "closure"],
)
def test_other_wrapped_calls_add_frames_and_raise_what_they_did(trace, call):
    def error_and_files():
        with pytest.raises((KeyError, RuntimeError)) as caught:
            call()
        return repr(caught.value), [frame.filename for frame in traceback.extract_tb(caught.tb)]

    bare_error, _ = error_and_files()
    with trace():
        torch.ones(1)
        error, files = error_and_files()
    assert error == bare_error
    assert any("/nanhound/_" in file for file in files)


def test_a_wrapped_method_cannot_be_pickled_unbound(trace):
    with trace():
        torch.ones(1)
        with pytest.raises(pickle.PicklingError):
            pickle.dumps(nn.Module.__call__)


def test_autograd_adds_two_gradients_into_a_new_tensor(trace):
    def adds_in_place():
        addresses = []

        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, gradient):
                result = gradient * 2
                addresses.append(result.data_ptr())
                return result

        x = torch.ones(4, requires_grad=True)
        (total,) = torch.autograd.grad((Double.apply(x) + Double.apply(x)).sum(), x)
        return total.data_ptr() in addresses

    assert adds_in_place()
    with trace():
        assert not adds_in_place()


def test_the_error_that_ends_the_block_is_asked_for_its_text(trace):
    class Spelt(Exception):
        def __str__(self):
            return "from __str__"

    with pytest.raises(Spelt), trace() as result:
        torch.ones(1)
        raise Spelt
    assert only(result).raw["failure"]["message"] == "from __str__"


def test_a_failed_allocation_is_tried_again_only_where_that_is_safe(tmp_path):
    source = """
        import resource
        import torch

        @torch.library.custom_op("test::fill_", mutates_args=["x"])
        def fill_(x: torch.Tensor) -> None:
            torch.ones(40 << 20)

        torch.set_num_threads(1)
        fill_(torch.ones(1))
        attempts = {
            "op": lambda: torch.ones(40 << 20),
            "no op": lambda: torch.UntypedStorage(160 << 20),
            "custom op in place": lambda: fill_(torch.ones(1)),
        }
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        for name, attempt in attempts.items():
            for _ in range(8):
                torch.ones(10 << 20)
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (20 << 20), unlimited[1]))
            try:
                attempt()
            except RuntimeError as error:
                print(name, "can't allocate" in str(error))
            resource.setrlimit(resource.RLIMIT_AS, unlimited)
        """
    process, _ = run_script(tmp_path, source)
    assert process.stdout.splitlines() == ["no op True", "custom op in place True"], process


def test_allocated_memory_includes_the_window(trace, gpu):
    with trace():
        before = torch.cuda.memory_allocated()
        torch.ones(1 << 20, device=gpu)
        assert torch.cuda.memory_allocated() >= before + (4 << 20)


def test_an_op_waits_for_an_external_stream_and_not_for_one_of_torchs(trace, gpu):
    def waits_for(stream):
        with torch.cuda.stream(stream):
            # The first call loads the kernel and allocates, which may wait too.
            for cycles in (0, 2_000_000_000):
                torch.cuda._sleep(cycles)
                torch.ones(1, device=gpu)
            return stream.query()

    torch.cuda.synchronize()
    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 1) == 0
    with trace():
        assert waits_for(torch.cuda.ExternalStream(handle.value))
        assert not waits_for(torch.cuda.Stream())


def test_a_replay_of_a_captured_graph_is_waited_for(trace, gpu):
    def is_done_after_replay():
        x, graph = torch.ones(4, device=gpu), new_cuda_graph()
        with torch.cuda.graph(graph):
            torch.cuda._sleep(1_000_000_000)
            y = x + 1
        graph.replay()
        is_done = torch.cuda.current_stream().query()
        assert y.tolist() == [2] * 4
        return is_done

    with trace():
        assert is_done_after_replay()
    assert not is_done_after_replay()


def test_only_what_a_pool_gave_out_before_tracing_began_is_held(trace, gpu):
    pool = torch.cuda.MemPool()

    def allocate():
        with torch.cuda.use_mem_pool(pool):
            return torch.empty(1 << 20, device=gpu)

    tensors = [allocate()]
    with trace():
        tensors.append(allocate())
        storages = [StorageWeakRef(tensor.fill_(1).untyped_storage()) for tensor in tensors]
        tensors.clear()
        assert [storage.expired() for storage in storages] == [False, True]


def test_cupti_is_taken_after_the_first_gpu_op(tmp_path, gpu):
    source = """
        import ctypes
        import torch

        torch.ones(2, device="cuda").sum().item()
        cupti = ctypes.CDLL(f"libcupti.so.{torch.version.cuda.split('.')[0]}")
        callback = ctypes.CFUNCTYPE(None)(lambda: None)
        print(cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) != 0)
        """
    process, _ = run_script(tmp_path, source)
    assert process.stdout == "True\n", process.stderr
