"""A rerun of the step log finds what `run` finds, and the program cannot tell that it happened."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F
from support import ask, descend, gist, marks_origin, only, same_bits
from torch import nn
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.ReLU(inplace=True))
        self.head = nn.Linear(16, 4)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.head(self.body(x))
        return self.head(checkpoint(self.body, x.requires_grad_(), use_reentrant=self.reentrant))


def distance(output, is_bad):
    keep = torch.ones(len(output), 1, device=output.device)
    keep[2] = not is_bad
    return (output * keep).square().sum(-1).sqrt().mean()  # origin


def state_of(model, device):
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters()), *generators]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_program_cannot_tell(watch, device, reentrant, set_to_none):
    def train(block):
        torch.manual_seed(0)
        model = Network(reentrant).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        cache = torch.zeros(64, 4096, device=device)
        with block as result:
            for step in range(3):
                optimizer.zero_grad(set_to_none)
                for micro_batch in range(3):
                    output = model(torch.randn(8, 8, device=device))
                    cache[torch.tensor([step], device=device)] += output.detach().sum()
                    distance(output, (step, micro_batch) == (2, 1)).backward()
                optimizer.step()
        return result, [*state_of(model, device), cache]

    _, bare = train(contextlib.nullcontext())
    result, watched = train(watch())
    assert (gist(only(result)), result.run.raw["reruns"]) == (("incident", "inf", "aten::div", "backward", 2), 1)
    assert marks_origin(only(result))
    assert all(map(same_bits, watched, bare))


def test_the_finding_and_its_replay_are_those_of_run(trace, watch, device):
    def train(block):
        torch.manual_seed(0)
        model = Network().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        with block as result:
            for step in range(4):
                with torch.autocast(device, torch.float16):
                    output = model(torch.randn(8, 8, device=device))
                descend((output * (1e6 if step == 3 else 1)).float().mean(), optimizer)
        replay = ask("replay", result.path)
        fields = {name: only(result).raw[name] for name in ("kind", "op", "source", "step", "element", "damage")}
        return fields, only(result).raw["slice"], replay["reproduced"], replay["fp32_cures"]

    traced, watched = (train(block) for block in (trace(), watch(on_incident="stop")))
    assert watched == traced
    assert watched[2]


def flip_once(tensor):
    """Sets the exponent's bits of one element, with no op."""
    infinity = torch.tensor([torch.inf])
    if tensor.is_cuda:
        torch.cuda.synchronize()
        pointers = map(ctypes.c_uint64, (tensor.data_ptr(), infinity.data_ptr(), 4))
        assert ctypes.CDLL("libcuda.so.1").cuMemcpyHtoD_v2(*pointers) == 0
        torch.cuda.synchronize()
    else:
        ctypes.memmove(tensor.data_ptr(), infinity.data_ptr(), 4)


@pytest.mark.parametrize("where", ["activation", "gradient"])
def test_a_flipped_bit_is_a_transient_fault(watch, device, where):
    model = Network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(on_incident="skip") as result:
        for step in range(6):
            optimizer.zero_grad()
            hidden = model.body(torch.randn(8, 8, device=device))
            if step == 3 and where == "activation":
                flip_once(hidden)
            model.head(hidden).square().mean().backward()
            if step == 3 and where == "gradient":
                flip_once(model.head.weight.grad)
            optimizer.step()
    finding = only(result)
    assert (finding.severity, finding.kind, finding.step) == ("incident", "transient", 3)
    assert finding.raw["device"] == str(model.head.weight.device)
    assert (finding.op, finding.module) == (
        ("aten::relu_", "body.3") if where == "activation" else ("aten::mm", "head")
    )
    assert all(words in finding.report() for words in ("rank 0", "race", "hardware"))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_rerun_whose_indices_would_be_out_of_range_stops_short(watch, device):
    table = nn.Embedding(4, 4).to(device)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    with watch() as result:
        indices = torch.full((1,), 99, dtype=torch.int32, device=device)
        torch.from_dlpack(indices).zero_()  # Another storage for the same memory, so the rerun misses this.
        descend(table(indices).sum() / 0, optimizer)
    assert only(result).kind == "unlocated"
    assert torch.ones(1, device=device).item() == 1


def test_says_so_if_the_inputs_were_not_kept_and_traces_the_next_steps(watch, device):
    model = nn.Linear(256, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [torch.randn(64, 256, device=device) for _ in range(6)]
    with watch(on_incident="skip", window_bytes=4096) as result:
        for step in range(6):
            optimizer.zero_grad()
            distance(model(batches.pop()), step >= 3).backward()
            for _ in range(300):  # Meanwhile only the log holds the batch.
                torch.ones(1)
            optimizer.step()
    lost, found = result.findings
    assert (lost.kind, lost.step) == ("unlocated", 3)
    assert "could not keep all of the step's inputs" in " ".join(lost.report().split())
    assert (found.op, found.step, marks_origin(found)) == ("aten::div", 4, True)


def test_a_batch_that_is_refilled_or_changed_in_place_is_kept_as_it_was(watch, device):
    weight = torch.ones(4, device=device, requires_grad=True)
    staging = torch.ones(4).numpy()
    shared, batch = torch.from_numpy(staging), torch.tensor([0.0, 1.0, 2.0, 3.0], device=device)
    with watch() as result:
        first = shared.to(device, copy=True)
        staging[:] = 0
        batch /= batch * first.log().add(1)  # origin
        (weight * batch).sum().backward()
    assert (only(result).op, only(result).raw["element"]["bad"]) == ("aten::div_", 1)


def test_inference_has_steps_too(watch, device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)), nn.Softmax(-1)).to(device)
    with watch() as result, torch.inference_mode():
        for call in range(2000):
            model(torch.full((1, 4), 3e38 if call == 1500 else 1.0, device=device) * 2)  # origin
    assert (only(result).op, marks_origin(only(result)), result.run.raw["reruns"]) == ("aten::mul", True, 1)


def test_a_loop_with_no_optimizer(watch, device):
    weight = torch.ones(4, device=device, requires_grad=True)
    with watch() as result:
        for step in range(8):
            (gradient,) = torch.autograd.grad((weight * (step != 7)).square().sum().sqrt(), weight)  # origin
            with torch.no_grad():
                weight -= 0.01 * gradient
    assert (only(result).op, only(result).raw["damage"]["type"]) == ("aten::div", "parameter")


def test_a_fault_in_the_second_of_two_optimizers(watch, device):
    first, second = nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (first, second)]
    with watch() as result:
        for step in range(4):
            x = torch.randn(8, 4, device=device)
            (first(x).sum() + distance(second(x), step == 2)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert (gist(only(result)), marks_origin(only(result))) == (("incident", "inf", "aten::div", "backward", 2), True)


def test_weights_that_an_untraced_update_spoils_are_reported(watch, device):
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = torch.optim.SGD([weight], 10, momentum=0.9)
    with watch() as result:
        for step in range(6):
            if step == 3:
                optimizer.state[weight]["momentum_buffer"].fill_(3e38)
            descend((weight * 100).sum(), optimizer)
    finding = only(result)
    assert (finding.kind, finding.step, finding.raw["damage"]["type"]) == ("unlocated", 3, "parameter")


def test_an_update_with_an_absurd_rate_is_traced(watch, device):
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = torch.optim.SGD([weight], 0.1)
    with watch() as result:
        for step in range(6):
            optimizer.param_groups[0]["lr"] = 3e38 if step == 3 else 0.1
            descend((weight * 100).sum(), optimizer)
    finding = only(result)
    assert (finding.kind, finding.step, finding.phase) == ("overflow", 3, "optimizer")


def test_weights_that_hold_infinities_by_design_survive_a_first_step_that_is_skipped(watch, device):
    scores = nn.Parameter(torch.tensor([0.0, 1.0, -torch.inf], device=device))
    optimizer = torch.optim.SGD([scores], 0.1)
    with watch(on_incident="skip") as result:
        for step in range(4):
            descend(scores.logsumexp(0) / torch.tensor(float(step), device=device), optimizer)
    assert (only(result).op, only(result).step, result.run.raw["skipped_updates"]) == ("aten::div", 0, 1)


def test_weights_that_hold_infinities_by_design_are_left_alone(watch, device):
    scores = nn.Parameter(torch.tensor([0.0, 1.0, -torch.inf], device=device))
    optimizer = torch.optim.SGD([scores], 0.1)
    with watch() as result:
        for _ in range(6):
            descend(scores.logsumexp(0), optimizer)
    assert (result.findings, result.run.raw["steps"], result.run.raw["reruns"]) == ((), 6, 0)


def test_a_sampled_step_warns_of_an_overflow_that_vanishes(watch, device):
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = torch.optim.SGD([weight], 0.0)
    with watch(history_every=4) as result:
        for step in range(10):
            large = torch.full((4,), 300.0 if step > 0 else 1.0, device=device).half()
            descend((weight * large.square().clamp(max=100)).sum(), optimizer)
    assert (gist(only(result)), only(result).raw["count"]) == (("warning", "overflow", "aten::pow", "forward", 4), 2)


def test_a_rerun_that_does_not_fit_moves_activations_to_the_host(watch, gpu):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.Tanh()) for _ in range(24))).to(gpu)
    optimizer = torch.optim.SGD(layers.parameters(), 0.0)
    x = torch.randn(16384, 4096, device=gpu)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    descend(distance(layers(x), False), optimizer)
    optimizer.zero_grad()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.max_memory_reserved() + 2**27) / total)
    try:
        with watch() as result:
            descend(distance(layers(x), True), optimizer)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (only(result).op, marks_origin(only(result))) == ("aten::div", True)


def test_an_error_that_a_nan_caused(watch):
    with pytest.raises(RuntimeError, match="probability"), watch() as result:
        weights = (torch.ones(4) - 2).sqrt()  # origin
        torch.multinomial(F.softmax(weights, 0), 1)
    assert marks_origin(only(result))


@pytest.mark.also_watched
def test_the_whole_step_is_saved_from_its_weights_and_batch(trace, device):
    def train(**options):
        torch.manual_seed(0)
        layers = [part for _ in range(40) for part in (nn.Linear(32, 32), nn.Tanh())]
        model = nn.Sequential(*layers, nn.Dropout(0.1)).to(device)
        x = torch.randn(2048, 32, device=device)
        with trace(window_bytes=4 << 20, slice_bytes=2 << 20, **options) as result:
            with torch.autocast(device, torch.float16):
                output = model(x) * 60000 * 100  # origin
            output.float().mean().backward()
        return result

    part, whole = train(), train(whole_step=True)
    assert only(part).raw["slice"]["ancestors_cut"]
    saved = only(whole).raw["slice"]
    assert (saved["cuts"], saved["inputs_lost"], saved["ops"] > 160) == ([], False, True)
    assert whole.path.stat().st_size < 2 << 20
    replay = ask("replay", "--device", "cpu", whole.path)
    assert (marks_origin(only(whole)), replay["reproduced"], replay["fp32_cures"]) == (True, True, True)
    assert ask("bisect", "--device", "cpu", "-o", whole.path.with_name("fix.json"), whole.path)["fp32_sites"]


def test_a_rerun_calls_a_custom_op_again(watch):
    calls = []

    @torch.library.custom_op("nanhound_test::counted_log", mutates_args=())
    def counted_log(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.sum().item())
        return x.log()

    with watch() as result:
        (counted_log(torch.zeros(2)) * torch.ones(2, requires_grad=True)).sum().backward()
    assert (only(result).op, calls) == ("nanhound_test::counted_log", [0, 0])


def test_a_line_whose_shapes_and_numbers_change_is_rerun_with_the_latest(watch, device):
    weight = nn.Parameter(torch.ones((), device=device))
    optimizer = torch.optim.SGD([weight], lr=0)
    # Enough distinct calls that the log forgets them on the way.
    with watch() as result:
        for step in range(300):
            x = torch.ones(2 + step % 7, 3, device=device)[:, step % 3]
            for part in range(40):
                x = x.add(weight, alpha=step + part / 64) / 1024
            descend((x * 0 + 250 - step).log().sum(), optimizer)
            if step == 250:
                break
    assert gist(only(result)) == ("incident", "inf", "aten::log", "forward", 250)
    assert only(result).inputs()["self"].tolist() == [0] * (2 + 250 % 7)


def test_running_statistics_are_rerun_from_what_that_step_found(watch, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.5)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with watch() as result:
        for step in range(5):
            output = model(torch.randn(8, 4, device=device))
            descend(output.sum() + (model[2].running_var - 2 * (step == 4)).log().sum(), optimizer)
    assert (gist(only(result)), result.run.raw["reruns"]) == (("incident", "nan", "aten::log", "forward", 4), 1)
    assert same_bits(only(result).inputs()["self"], model[2].running_var.cpu() - 2)


def times_coo(x, scale):
    return torch.sparse.mm((torch.ones(4, 4, device=x.device) * scale).to_sparse(), x)  # origin


def times_csr(x, scale):
    return torch.sparse.mm((torch.ones(4, 4, device=x.device) * scale).to_sparse_csr(), x)  # origin


def plus_sparse_in_place(x, scale):
    return (x * scale).add_((torch.ones(4, 4, device=x.device) * scale).to_sparse())  # origin


def through_nested(x, scale):
    return (torch.nested.as_nested_tensor(list(x + 1)) * scale).to_padded_tensor(0)  # origin


@pytest.mark.parametrize("left_out", [times_coo, times_csr, plus_sparse_in_place, through_nested])
@pytest.mark.parametrize("divisor", [1, 0])
def test_an_op_that_cannot_be_rerun_is_named_unless_an_earlier_one_is_to_blame(watch, left_out, divisor):
    weight = torch.ones(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    with watch() as result:
        for step in range(4):
            x = weight / (divisor if step == 3 else 1)
            descend(left_out(x, 3e38 if step == 3 else 1).cos().sum(), optimizer)
    finding = only(result)
    assert (finding.step, finding.kind) == (3, "unlocated" if divisor else "inf"), finding.report()
    assert marks_origin(finding) if divisor else finding.op == "aten::div"
    assert ("nanhound replay" in finding.report()) == (not divisor)
