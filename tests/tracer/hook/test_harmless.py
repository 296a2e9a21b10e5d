"""The tracer never changes or fails the program."""

import gc
import importlib.util
import os
import pickle
import resource
import signal
import stat
import sys
import threading
import weakref

import nanhound
import pytest
import torch
import torch.nn.functional as F
from nanhound import _describe
from support import descend, gaps, new_cuda_graph, only, same_bits
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.also_watched


def train(device, steps=4):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(32, 4)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(steps):
        with torch.autocast(device, torch.float16):
            logits = model(torch.randn(8, 16, device=device))
        descend(F.cross_entropy(logits.float(), torch.randint(4, (8,), device=device)), optimizer)
        # A harmless overflow, which the tracer runs again to diagnose.
        F.dropout(torch.full((4,), 300.0, device=device).half().square().rsqrt())
    return [*model.state_dict().values(), torch.rand(4, device=device)]


def overflow(device, size=4):
    x = torch.full((size,), 300.0, device=device).half().requires_grad_()
    (x * x).sum().backward()


@pytest.mark.parametrize("window", [None, 0, 4096])
def test_results_and_random_numbers_stay_the_same_bit_for_bit(trace, device, verb, window):
    expected = train(device)
    with trace(window_bytes=window, history_every=2 if verb == "watch" else 0) as result:
        found = train(device)
    assert all(map(same_bits, expected, found))
    assert [finding.severity for finding in result.findings] == ["warning"]


def test_finds_the_origin_with_no_window_at_all(trace, device):
    with trace(window_bytes=0) as result:
        x = torch.full((4,), 300.0, device=device).half()
        x.mul_(x).add_(1)
        (x * torch.ones(1, device=device, requires_grad=True)).sum().backward()
    assert (only(result).kind, only(result).op) == ("overflow", "aten::mul_")
    assert "no room" in gaps(result.run)


@pytest.mark.run_only
def test_the_window_keeps_to_its_budget(trace, device):
    with trace(window_bytes=8 << 20) as result:
        x = torch.randn(256, 256, device=device)
        for _ in range(400):
            x = x.tanh()
    assert 0 < result.run.raw["coverage"]["peak_window_bytes"] <= 9 << 20


def test_the_budget_covers_storages_that_ops_only_read_or_partly_write(trace, device):
    with trace(window_bytes=8 << 20):
        storages = []
        for _ in range(100):
            cache = torch.empty(1 << 18, device=device)
            cache[:8] = 1
            storages.append(StorageWeakRef(cache.untyped_storage()))
        assert sum(not storage.expired() for storage in storages) <= 10


def test_the_window_leaves_room_for_a_large_storage_that_the_program_drops(trace, device):
    with trace(window_bytes=8 << 20):
        large = torch.ones(3 << 18, device=device)
        held = [(StorageWeakRef(large.untyped_storage()), large.nbytes)]
        for _ in range(100):
            small = large[: 1 << 16].tanh()
            held.append((StorageWeakRef(small.untyped_storage()), small.nbytes))
        del large, small
        # It is swept after each eighth of the budget.
        assert sum(size for storage, size in held if not storage.expired()) <= 9 << 20


@pytest.mark.parametrize(
    "view", [lambda x: x.view(5), lambda x: x.select(0, 7), lambda x: x.transpose(0, 3), lambda x: x.expand(3, 3)]
)
def test_a_view_that_fails_raises_what_it_would_have(trace, device, view):
    x = torch.ones(2, 2, device=device)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        view(x)
    with trace(), pytest.raises(expected.type) as found:
        view(x)
    assert str(found.value) == str(expected.value)


def test_holds_no_file_descriptor_of_a_shared_tensor(trace):
    with trace():
        torch.ones(4).share_memory_()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(50):
            torch.ones(4).share_memory_().add_(1)
        assert len(os.listdir("/proc/self/fd")) <= before + 1


def test_patched_functions_take_and_give_what_they_did(trace):
    class Scaler(torch.amp.GradScaler):
        def scale(self, loss, times=1):
            return super().scale(loss) * times

        def update(self):
            super().update()
            return "updated"

    with trace():
        weight, scaler = torch.ones(1, requires_grad=True), Scaler("cpu", init_scale=2)
        scaler.scale(loss=weight.sum(), times=3).backward()
        assert weight.grad.item() == 6
        scaler.step(optimizer=torch.optim.SGD([weight]))
        assert scaler.update() == "updated"
        assert pickle.loads(pickle.dumps(torch.cuda.empty_cache)) is torch.cuda.empty_cache
        scripted = torch.jit._script.script(nn.BatchNorm1d(1))
        scripted.register_buffer("running_mean", torch.ones(1))
        assert scripted.running_mean.item() == 1


def test_loads_no_lazy_module(trace, tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("print('loaded', file=open(__file__ + '.ran', 'w'))")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "lazy", module)
    spec.loader.exec_module(module)
    with trace() as result:
        overflow("cpu")
    assert "numpy" in only(result).raw["environment"]["packages"]
    assert not (tmp_path / "lazy.py.ran").exists()


def test_keeps_no_module_or_tensor_object_alive(trace, device):
    with trace():
        model = nn.Linear(2, 2).to(device)
        output = model(torch.ones(2, device=device))
        descend(output.sum(), torch.optim.SGD(model.parameters()))
        references = [weakref.ref(thing) for thing in (model, model.weight, output)]
        del model, output
        gc.collect()
        assert [reference() for reference in references] == [None] * 3


def test_autograd_still_steals_a_gradient_buffer(trace, device):
    weight, seen = torch.ones(4, device=device, requires_grad=True), []
    with trace():
        weight.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
        (weight * 2).sum().backward()
    assert seen == [weight.grad.data_ptr()]


def test_survives_memory_that_is_freed_without_an_op(trace, device):
    with trace() as result:
        x = torch.randn(1 << 16, device=device).tanh()
        x.untyped_storage().resize_(0)
    assert result.findings == ()


def test_passes_unusual_tensors_through(trace, device, verb):
    def compute():
        dense = torch.arange(6.0, device=device).view(2, 3)
        nested = torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged)
        meta = torch.ones(2, device="meta").exp()
        conjugate = torch.complex(dense, dense).conj()
        return [
            (dense.to_sparse() * 2).to_dense(),
            (dense.to_sparse_csr() * 2).to_dense(),
            nested.sin().values(),
            torch.tensor(meta.shape),
            conjugate @ conjugate.t(),
            dense.to(torch.float8_e4m3fn).float(),
            torch.empty(0, 3, device=device).sum(0),
            torch.func.jvp(lambda x: x * dense, (dense,), (dense,))[1],
        ]

    with trace() as result:
        found = compute()
    assert all(map(same_bits, compute(), found))
    assert verb == "watch" or "sparse" in gaps(result.run)
    assert "fault in nanhound" not in gaps(result.run)


def test_a_dispatch_mode_sees_none_of_the_tracers_own_ops(trace, device, verb):
    def flops():
        with FlopCounterMode(display=False) as counter:
            x = torch.full((8, 8), 300.0, device=device).half()
            (x @ x).rsqrt()
        return counter.get_total_flops()

    with trace(history_every=1 if verb == "watch" else 0) as result:
        traced_flops = flops()
    assert traced_flops == flops()
    assert only(result).op == "aten::mm"


def test_traces_threads_that_run_at_once(trace, device):
    def work(fails):
        for _ in range(200):
            torch.randn(8, 8, device=device, requires_grad=True).tanh().clone().mul_(2).sum().backward()
        if fails:
            overflow(device)

    with trace(keep_going=True) as result:
        threads = [threading.Thread(target=work, args=(number == 2,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert result.run.coverage.ops > 4 * 200 * 5
    assert only(result).op == "aten::mul"


def test_a_full_disk_costs_only_the_tensors(trace, capfd):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
        with trace(keep_going=True) as result:
            overflow("cpu", size=1 << 21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert only(result).op == "aten::mul"
    assert "could not be saved" in gaps(result.run)
    assert capfd.readouterr().err.count("nanhound: warning") == 1


@pytest.mark.parametrize("for_good", [False, True])
def test_a_folder_that_vanishes_does_not_fail_the_program(tmp_path, capfd, for_good):
    with nanhound.trace(tmp_path / "out") as result:
        os.rmdir(tmp_path / "out")
        if for_good:
            (tmp_path / "out").write_text("A file keeps the folder from being made again.")
        found = train("cpu")
    assert all(map(same_bits, train("cpu"), found))
    assert [finding.op for finding in result.findings] == ([] if for_good else ["aten::pow"])
    assert (result.run is None, capfd.readouterr().err.count("nanhound: warning")) == (for_good, for_good)


def test_an_interrupt_that_lands_inside_the_tracer_reaches_the_program(trace, monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), trace():
        monkeypatch.setattr(_describe, "header", interrupt)
        train("cpu")


def test_what_a_signal_handler_raises_inside_the_tracer_reaches_the_program(trace, monkeypatch):
    def time_out(*_):
        monkeypatch.undo()
        raise TimeoutError

    handler = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError), trace():
            monkeypatch.setattr(_describe, "header", lambda: signal.raise_signal(signal.SIGUSR1))
            train("cpu")
    finally:
        signal.signal(signal.SIGUSR1, handler)


def test_a_trace_is_private_and_holds_no_secret_variable_or_argument(trace, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    for name in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, name, ["train.py", "--token=swordfish"])
    with trace() as result:
        overflow("cpu")
    assert stat.S_IMODE(result.path.stat().st_mode) == 0o600
    assert b"train.py" in result.path.read_bytes()
    assert b"swordfish" not in result.path.read_bytes()


def test_no_tensors_keeps_statistics_alone(trace):
    marked = torch.tensor([1234.5678] * 4 + [0.0], requires_grad=True)
    for tensors in (True, False):
        with trace(tensors=tensors) as result:
            marked.log().sum().backward()
        assert only(result).op == "aten::log"
        assert (marked.detach()[:4].numpy().tobytes() in result.path.read_bytes()) == tensors


def test_a_job_that_fits_without_the_window_fits_with_it(trace, gpu, verb):
    def job():
        x = torch.zeros(16 << 20, device=gpu)
        for _ in range(30):
            x = x.add(1).tanh()
        return torch.rand(400 << 20, device=gpu)[:8].clone()

    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (1900 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        expected = job()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        # `watch` has a window only in the steps that it samples.
        with trace(window_bytes=1 << 30, history_every=int(verb == "watch")) as result:
            found = job()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert same_bits(expected, found)
    assert "given back" in gaps(result.run)


def test_side_streams_are_checked(trace, gpu):
    side = torch.cuda.Stream()
    with trace() as result:
        x = torch.full((1 << 20,), 300.0, device=gpu).half()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            y = x * x
        torch.cuda.current_stream().wait_stream(side)
        y.add_(1).mul(torch.ones(1, device=gpu, requires_grad=True)).sum().backward()
    assert only(result).op == "aten::mul"
    assert only(result).raw["element"]["bad"] == 1 << 20


@pytest.mark.run_only
def test_cuda_graphs_capture_and_replay(trace, gpu):
    with trace() as result:
        x = torch.ones(8, device=gpu).mul(2)
        graph = new_cuda_graph()
        with torch.cuda.graph(graph):
            y = x.mul(3).add_(1)
        x.fill_(5)
        graph.replay()
        assert y.sum().item() == 8 * 16
        overflow(gpu)
    assert only(result).op == "aten::mul"
    assert "CUDA graphs" not in gaps(result.run)
