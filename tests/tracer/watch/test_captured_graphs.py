"""CUDA graphs that the program captures itself. On the host, HostGraph stands in for one."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from nanhound import _native, _session
from support import ask, gaps, gist, marks_origin, new_cuda_graph, only, same_bits
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.also_watched


@contextlib.contextmanager
def with_no_op():
    _native.tracer().hide_ops(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _native.tracer().hide_ops(False)


def not_a_site(function):
    """A real capture adds no frame to an op's stack, and nanhound passes over those of torch's dispatch."""
    function.__code__ = function.__code__.replace(co_filename=torch._ops.__file__)
    return function


class HostGraph(TorchDispatchMode):
    """A capture leaves the inputs and the generator as they were. A replay writes to the capture's memory."""

    is_hooked = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def capture_begin(self):
        self.calls, self.overwritten, self.generator = [], [], torch.get_rng_state()
        self.__enter__()

    @not_a_site
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for declared, given in zip(op._schema.arguments, args, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                with with_no_op():
                    self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(given)]
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.namespace == "aten":
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        with with_no_op():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
        torch.set_rng_state(self.generator)

    def replay(self):
        with with_no_op():
            for op, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.detach().copy_(new)


def capture(device, work, warm_up=1):
    """Returns the graph, and what `work` gave as it was captured."""
    if device == "cpu":
        if _session._state.hooks and not HostGraph.is_hooked:
            _session._state.hooks.cuda_graphs.hook(HostGraph, lambda: -1)
            HostGraph.is_hooked = True
        for _ in range(warm_up):
            work()
        graph = HostGraph()
        graph.capture_begin()
        result = work()
        graph.capture_end()
        return graph, result
    graph, side = new_cuda_graph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(warm_up):
            work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, work()


class Length(nn.Module):
    def forward(self, x):
        return x.square().sum(1).sqrt()  # origin


def train(device, bad_step, steps=7):
    """Steps 0 to 2 warm up. A row of zeros gives a finite loss, and spoils the weights in the same replay."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 8, bias=False), Length()).to(device)
    on_gpu = device == "cuda"
    optimizer = torch.optim.Adam(model.parameters(), capturable=True) if on_gpu else torch.optim.SGD(model.parameters())
    x = torch.ones(4, 16, device=device)

    def step():
        optimizer.zero_grad()
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, loss = capture(device, step, warm_up=3)
    losses = []
    for number in range(3, steps):
        x.copy_(torch.randn(4, 16))
        x[2] *= number != bad_step
        graph.replay()
        losses.append(loss.clone())
    return [*losses, *model.parameters(), torch.rand(1, device=device)]


def test_a_fault_in_a_whole_step_graph_is_named_and_can_be_replayed(trace, device, tmp_path):
    with trace() as result:
        train(device, bad_step=5)
    assert gist(only(result)) == ("incident", "inf", "aten::div", "backward", 5)
    assert (only(result).module, marks_origin(only(result))) == ("2", True)
    assert ask("replay", tmp_path)["reproduced"]


@pytest.mark.parametrize("bad_step", [None, 4])
def test_the_results_stay_the_same_and_spoilt_weights_are_told_once(trace, device, bad_step):
    with trace(history_every=1, keep_going=True) as result:
        found = train(device, bad_step)
    assert [finding.step for finding in result.findings] == ([] if bad_step is None else [bad_step])
    assert "optimizer's step" in gaps(result.run)
    assert "fault in nanhound" not in gaps(result.run)
    assert all(map(same_bits, found, train(device, bad_step)))


def test_weights_that_there_is_no_room_to_copy_still_give_an_incident(trace, device):
    with trace(window_bytes=64) as result:
        train(device, bad_step=5)
    assert (only(result).severity, only(result).kind, only(result).step) == ("incident", "unlocated", 5)
    assert "1.weight" in only(result).report()


def test_dropout_draws_the_replays_mask_again(trace, device):
    class Logarithm(nn.Module):
        def forward(self, x, offset):
            kept = F.dropout(x, 0.5)
            return kept, (kept + offset).log()  # origin

    with trace() as result:
        x, offset, model = torch.ones(256, device=device), torch.ones(1, device=device), Logarithm()
        graph, (kept, _) = capture(device, lambda: model(x, offset))
        graph.replay()
        offset.fill_(-1)
        graph.replay()
    assert (only(result).kind, marks_origin(only(result))) == ("nan", True)
    assert only(result).raw["element"]["bad"] == (kept == 0).sum()


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.sum(1, keepdim=True)  # origin


@pytest.mark.parametrize("value", [1, 0])
def test_a_warm_up_on_dummy_inputs_is_no_finding_but_a_replay_on_them_is(trace, device, value):
    with trace() as result:
        x, model = torch.zeros(4, 8, device=device), Normalise()
        graph, _ = capture(device, lambda: model(x))
        x.fill_(value)
        graph.replay()
    assert [(finding.severity, marks_origin(finding)) for finding in result.findings] == [("incident", True)][value:]


def serve(device, rows):
    x, model = torch.ones(4, 8, device=device), Normalise()
    x[3] = 0
    graph, y = capture(device, lambda: model(x))
    for _ in range(3):
        graph.replay()
        y[:rows].sum().item()
    return y


def test_padding_that_the_program_leaves_out_is_no_finding(trace, device):
    with trace() as result:
        y = serve(device, rows=3)
    assert (result.findings, y[3].isnan().all()) == ((), True)


def test_a_nan_that_the_program_takes_from_a_graph_is_one(trace, device):
    with trace() as result:
        serve(device, rows=4)
    assert (only(result).severity, only(result).op, marks_origin(only(result))) == ("incident", "aten::div", True)


def test_a_nan_from_before_the_replay_keeps_its_origin(trace, device):
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    with trace() as result:
        graph, y = capture(device, lambda: x.mul_(2).exp())
        x.copy_((x - 9).sqrt())  # origin
        graph.replay()
        (y * weight).sum().backward()
    assert (only(result).op, marks_origin(only(result))) == ("aten::sqrt", True)


def test_a_graph_from_before_tracing_is_listed_as_unchecked(trace, device):
    with trace():
        capture(device, lambda: torch.ones(1, device=device))
    x = torch.ones(4, device=device)
    graph, _ = capture(device, x.exp)
    with trace() as result:
        x.add_(1)
        graph.replay()
    assert "replays of CUDA graphs" in gaps(result.run)


def test_a_graph_keeps_none_of_the_programs_memory(trace, gpu):
    with trace():
        x = torch.ones(1024, device=gpu)
        graph, y = capture(gpu, lambda x=x: x.mul_(2).exp())
        graph.replay()
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, y)]
    del x, y
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True]
