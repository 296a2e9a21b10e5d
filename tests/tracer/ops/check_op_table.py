"""Tries the claims of the table of ops (tracer/ops/op_table.cc) on real calls.

It runs PyTorch's OpInfo samples, forward and backward, and a few calls that those lack. At each op it asks the table
what the op will do, and runs the op on altered copies of its arguments to see whether that is so. It needs the build
of `make test`, and must not import nanhound, whose library holds the same protobuf schemas as the one loaded here.
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import os
import random
import sys
import warnings
from numbers import Number
from pathlib import Path

import torch
import torch.distributed.fsdp  # noqa: F401 (it registers its ops)
import torch.nn.functional as F
import torchvision  # noqa: F401 (it registers its ops)
from torch.testing._internal import common_methods_invocations as opinfos
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

BUILD = Path(os.environ.get("NANHOUND_BUILD", Path(__file__).parents[3] / "build/main"))
PINNED_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
OPINFOS = [
    *opinfos.op_db,
    *opinfos.foreach_unary_op_db,
    *opinfos.foreach_binary_op_db,
    *opinfos.foreach_pointwise_op_db,
    *opinfos.foreach_reduce_op_db,
    *opinfos.foreach_other_op_db,
]
POISONS = (math.nan, math.inf, -math.inf)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

torch.ops.load_library(str(BUILD / "test-bin/libop_claims.so"))


def stem(name):
    name = name if name.endswith("__") else name.removesuffix("_")
    return name.removeprefix("aten::").removeprefix("_foreach_") if name.startswith("aten::") else name


def check_names(rows):
    """Yields what is wrong with the names of the rows, and of their arguments."""
    arguments = collections.defaultdict(set)
    for schema in torch._C._jit_get_all_schemas():
        for name in (stem(schema.name), schema.name.partition("::")[0] + "::*"):
            arguments[name].update(argument.name for argument in schema.arguments)
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    for name, count in collections.Counter(row["name"] for row in rows).items():
        if count > 1:
            yield name, "it has several rows"
    for row in rows:
        if row["name"] not in arguments:
            if not row["new"] or version >= NEWEST_TORCH:
                yield row["name"], "there is no such op"
        elif row["new"] and version == PINNED_TORCH:
            yield row["name"], "the pinned torch has it"
        elif missing := set(row["hidden_writes"]) - arguments[row["name"]]:
            yield row["name"], f"it has no argument {missing.pop()}"


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def floats(values):
    return [tensor for tensor in tensors(values) if tensor.dtype in FLOATS and tensor.numel() > 0]


def bits(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
    return tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def same(these, those):
    return list(map(bits, these)) == list(map(bits, those))


def close(these, those):
    """For results that a GPU may add up in another order."""
    return all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-2, atol=1e-2, equal_nan=True)
        for a, b in zip(floats(these), floats(those), strict=True)
    )


def finite(values):
    return all(tensor.isfinite().all() for tensor in floats(values))


def plant(tensor, value, place):
    tensor[torch.unravel_index(torch.tensor(place % tensor.numel()), tensor.shape)] = value


@functools.cache
def twin_of(op):
    return getattr(torch.ops.op_claims, torch.ops.op_claims.define_twin(op._schema.name, op._schema.overload_name))


class Call:
    """One call of an op, with a copy of its arguments as they were, in the schema's order."""

    def __init__(self, op, args, kwargs):
        self.op, self.schema = op, op._schema.arguments
        given = dict(zip((argument.name for argument in self.schema), args, strict=False)) | kwargs
        self.given = [given.get(argument.name) for argument in self.schema]
        self.was_given = [argument.name in given for argument in self.schema]
        self.before = tree_map_only(torch.Tensor, torch.clone, self.given)
        # Not those of the copy: a lazily conjugated tensor and its clone reach the host by different kernels.
        self.bits_before = [list(map(bits, tensors(value))) for value in self.given]
        # Only aten's own ops take a number for a tensor.
        for_twin = [
            torch.tensor(value) if str(argument.type) == "Tensor" and isinstance(value, Number) else value
            for argument, value in zip(self.schema, self.before, strict=True)
        ]
        self.claims = json.loads(self.invoke(twin_of(op), for_twin))

    def invoke(self, op, values):
        entries = zip(self.schema, values, self.was_given, strict=True)
        chosen = [(argument, value) for argument, value, was_given in entries if was_given]
        return op(*(v for a, v in chosen if not a.kwarg_only), **{a.name: v for a, v in chosen if a.kwarg_only})

    def slots(self, claim):
        return [slot for slot, claims in enumerate(self.claims["arguments"]) if claims[claim]]

    def rerun(self, alter=lambda values: None):
        """The outputs, in the tracer's order, for arguments that `alter` has changed."""
        values = tree_map_only(torch.Tensor, torch.clone, self.before)
        alter(values)
        torch.manual_seed(0)
        results = self.invoke(self.op, values)
        returned = self.op._schema.returns
        results = results if len(returned) > 1 else [results] * len(returned)
        new = [result for result, declared in zip(results, returned, strict=True) if declared.alias_info is None]
        return tensors([new, [values[slot] for slot in self.slots("writes")]])

    def plantings(self, slots, value):
        """Yields the slot, the position in its list and the outputs, with `value` in one element at a time."""
        for slot in slots:
            for position, tensor in enumerate(tensors(self.before[slot])):
                for place in {0, tensor.numel() // 2, tensor.numel() - 1} if floats(tensor) else ():
                    alter = functools.partial(self.plant_in, slot, position, value, place)
                    yield slot, position, self.rerun(alter)

    @staticmethod
    def plant_in(slot, position, value, place, values):
        plant(tensors(values[slot])[position], value, place)


def unread_arguments_do_not_matter(call):
    unread = [slot for slot, claims in enumerate(call.claims["arguments"]) if not claims["reads"]]
    if not floats([call.before[slot] for slot in unread]):
        return None

    def spoil(values):
        for tensor in floats([values[slot] for slot in unread]):
            tensor.fill_(math.nan)

    return close(call.rerun(spoil), call.rerun())


def non_finite_values_are_passed_on(call):
    verdicts = []
    for poison in POISONS:
        for slot, position, outputs in call.plantings(call.slots("passed_on"), poison):
            if call.claims["foreach"]:
                witness = outputs[position : position + 1] if isinstance(call.before[slot], list | tuple) else []
            else:
                witness = [output for output in outputs if output.numel() and output.dtype.is_floating_point][:1]
            verdicts += [not finite(output) for output in floats(witness)]
    return all(verdicts) if verdicts else None


def finite_values_stay_finite(call):
    if not call.claims["keeps_finite"] or not floats(call.before):
        return None
    largest = torch.finfo(floats(call.before)[0].dtype).max
    return all(finite(outputs) for value in (largest, -largest) for *_, outputs in call.plantings([0], value))


def a_vanished_infinity_acts_like_a_large_number(call):
    signs = (1, -1) if call.claims["discards"] else (-1,) if call.claims["takes_masks"] else ()
    # fp16 has no number that is large enough, and a sample with a mask of its own may end up wholly masked.
    if {tensor.dtype for tensor in floats(call.before)} != {torch.float32} or not finite(call.before):
        return None
    slots = call.slots("reads")
    if not call.claims["discards"]:
        # A mask that hides a whole row has no one right answer.
        slots = [slot for slot in slots if all(min(x.shape, default=1) > 1 for x in tensors(call.before[slot]))]
    verdicts = []
    for sign in signs:
        pairs = zip(call.plantings(slots, sign * math.inf), call.plantings(slots, sign * 1e30), strict=True)
        verdicts += [close(infinite, large) for (*_, infinite), (*_, large) in pairs if finite(infinite)]
    return all(verdicts) if verdicts else None


def data_is_only_moved(call):
    inputs = floats([call.before[slot] for slot in call.slots("reads")])
    if not call.claims["moves_data"] or not inputs:
        return None
    if any(tensor.dtype not in FLOATS and tensor.dtype != torch.bool for tensor in tensors(call.before[:1])):
        return None
    fillers = [0, *(value for value in call.before if isinstance(value, int | float))]
    for output in floats(call.rerun()):
        known = [tensor.flatten().cpu().to(output.dtype) for tensor in tensors([call.before, torch.tensor(fillers)])]
        values = output[~output.isnan()].cpu().double()
        if not torch.isin(values, torch.cat(known).double()).all():
            return False
    return True


def only_ops_with_poles_make_infinities_of_small_numbers(call):
    if call.claims["has_poles"] or not call.claims["pointwise"] or not floats(call.before):
        return None
    if any(isinstance(value, float) and not abs(value) <= 10 for value in tree_leaves(call.before)):
        return None

    def fill(first, others, values):
        for number, tensor in enumerate(floats(values)):
            tensor.fill_(others if number else first)

    points = [(0, 0), (1, 0), (0, 1), (1, 1), (-1, 0), (-1, -1)]
    outputs = [call.rerun(functools.partial(fill, *point)) for point in points]
    return not any(output.isinf().any() for output in floats(outputs))


def results_are_finite_in_the_domain(call):
    slot = call.claims["domain_argument"]
    if not call.claims["domain"] or not floats(call.before[slot]):
        return None

    def fill(value, values):
        for tensor in floats(values):
            tensor.fill_(0.5)
        for tensor in floats(values[slot]):
            tensor.fill_(value)

    # A scalar, or an integer tensor, can spoil the result by itself.
    if any(isinstance(value, int | float) and not 0 < abs(value) <= 4 for value in tree_leaves(call.before)):
        return None
    if len(floats(call.before)) < len(tensors(call.before)):
        return None
    return all(finite(call.rerun(functools.partial(fill, value))) for value in call.claims["domain"])


def a_rerun_gives_the_same_bits(call):
    return same(call.rerun(), call.rerun()) if call.claims["repeatable"] else None


def list_positions_and_elements_stand_apart(call):
    if not call.claims["foreach"] or not isinstance(call.before[0], list | tuple):
        return None
    count, usual = len(call.before[0]), call.rerun()
    verdicts = []
    for _, position, outputs in call.plantings([0], math.nan):
        others = [number for number in range(count) if number != position]
        verdicts.append(same([outputs[number] for number in others], [usual[number] for number in others]))
        if call.claims["pointwise"] and usual[position].shape == call.before[0][position].shape:
            verdicts.append(int(outputs[position].isnan().sum() - usual[position].isnan().sum()) <= 1)
    return all(verdicts) if verdicts else None


def indices_of(call):
    by_address = {tensor._cdata: tensor for tensor in tensors(call.before)}
    return [(by_address[bounds["tensor"]], bounds) for bounds in call.claims["bounds"]]


def accepted_indices_are_in_bounds(call):
    # An op with nothing to do looks at no index.
    if not call.claims["asserts_on_indices"] or not call.claims["bounds"] or call.before[0].numel() == 0:
        return None
    return all(
        bounds["low"] <= index < bounds["high"] or index == bounds["ignored"]
        for indices, bounds in indices_of(call)
        for index in indices.flatten().tolist()
    )


def only_indexed_rows_are_touched(call):
    if not call.claims["indexed_rows"] or not call.claims["bounds"] or not floats(call.before[0]):
        return None
    table = call.before[0]
    untouched = torch.zeros(table.shape, dtype=torch.bool, device=table.device)
    for indices, bounds in indices_of(call):
        other = torch.ones(bounds["high"], dtype=torch.bool, device=table.device)
        other[indices.flatten().long()] = False
        shape = [-1 if dim == bounds["dim"] else 1 for dim in range(table.dim())]
        untouched |= other.view(table.shape if bounds["dim"] is None else shape)
    spoiled, usual = call.rerun(lambda values: values[0].masked_fill_(untouched, math.nan))[0], call.rerun()[0]
    if 0 not in call.slots("writes"):
        return close(spoiled, usual)
    return same([usual[untouched]], [table[untouched]]) and close(spoiled[~untouched], usual[~untouched])


# Each gives whether the call bears a claim out, or None if the claim is not made of it.
CHECKS = (
    unread_arguments_do_not_matter,
    non_finite_values_are_passed_on,
    finite_values_stay_finite,
    a_vanished_infinity_acts_like_a_large_number,
    data_is_only_moved,
    only_ops_with_poles_make_infinities_of_small_numbers,
    results_are_finite_in_the_domain,
    a_rerun_gives_the_same_bits,
    list_positions_and_elements_stand_apart,
    accepted_indices_are_in_bounds,
    only_indexed_rows_are_touched,
)
CLAIMS = ("it_draws_nothing", "it_writes_nothing_else", *(check.__name__ for check in CHECKS))


def generator_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def is_plain(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor._is_zerotensor():
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class Checker(TorchDispatchMode):
    def __init__(self, device, calls_per_op):
        super().__init__()
        self.device, self.calls_per_op = device, calls_per_op
        self.calls = collections.Counter()
        self.tried = collections.defaultdict(set)  # The ops on which each claim was tried.
        self.written = set()  # Each op and argument that was seen to change.
        self.wrong = set()

    def note(self, call, claim, holds, detail=""):
        if holds is not None:
            self.tried[claim].add(call.claims["stem"])
            if not holds:
                self.wrong.add((str(call.op), "it is not so that " + claim.replace("_", " ") + detail))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.calls[op] += 1
        if self.calls[op] > self.calls_per_op or not all(map(is_plain, tensors([args, kwargs]))):
            return op(*args, **kwargs)
        try:
            call = Call(op, args, kwargs)
        except Exception as error:
            self.wrong.add((str(op), f"its claims could not be read: {error}"))
            raise
        states = generator_states(self.device)
        results = op(*args, **kwargs)
        if not call.claims["composite"] and all(map(is_plain, tensors(results))):
            try:
                self.check(call, states)
            except Exception as error:
                self.wrong.add((str(op), f"a check raised {error!r}"))
        return results

    def check(self, call, states):
        if not call.claims["random"]:
            self.note(call, "it_draws_nothing", same(states, generator_states(self.device)))
        if torch.Tag.inplace_view not in call.op.tags:
            self.check_writes(call)
        if call.claims["computes"]:
            for check in CHECKS:
                self.note(call, check.__name__, check(call))

    def check_writes(self, call):
        writable = tensors([call.given[slot] for slot in call.slots("writes")])
        storages = {tensor.untyped_storage().data_ptr() for tensor in writable}
        for argument, now, before in zip(call.schema, call.given, call.bits_before, strict=True):
            for tensor, old_bits in zip(tensors(now), before, strict=True):
                changed = bits(tensor) != old_bits
                if changed:
                    self.written.add((call.claims["stem"], argument.name))
                if tensor.untyped_storage().data_ptr() not in storages:
                    self.note(call, "it_writes_nothing_else", not changed, f" ({argument.name})")


def backward(outputs):
    if ends := [tensor for tensor in tensors(outputs) if tensor.requires_grad]:
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])


def run_samples(checker, info, device, dtype):
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    torch.manual_seed(0)
    for requires_grad, function in ((differentiable, info.op), (False, info.inplace_variant)):
        samples = list(info.sample_inputs(device, dtype, requires_grad=requires_grad)) if function else []
        checker.calls.clear()
        for sample in random.Random(0).sample(samples, min(len(samples), 2 * checker.calls_per_op)):
            # Not every sample is valid in place, or has a gradient.
            with contextlib.suppress(Exception), checker:
                backward(function(sample.input, *sample.args, **sample.kwargs))


def run_other_calls(device):
    """What a sample may lack: the ops with hidden writes, those of optimizers, and one for each check."""

    def new(*shape):
        return torch.rand(shape, device=device) + 0.5

    for training in (True, False):
        backward(F.batch_norm(new(4, 3, 2, 2).requires_grad_(), new(3), new(3), new(3), new(3), training))
        torch.native_batch_norm(new(4, 3), None, None, new(3), new(3), training, 0.1, 1e-5)
    torch.batch_norm_update_stats(new(4, 3), new(3), new(3), 0.1)
    for layer in (torch.nn.LSTM, torch.nn.GRU):
        backward(layer(4, 4, num_layers=2, dropout=0.5, device=device)(new(3, 2, 4))[0])
    if device == "cuda":
        statistics = [new(2, 3), new(2, 3), new(3), new(3), 0.1, 1e-5]
        torch.batch_norm_gather_stats(new(4, 3), *statistics, 4)
        torch.batch_norm_gather_stats_with_counts(new(4, 3), *statistics, new(2) + 4)
    for scalars in (torch.tensor([1.0, 2.0]), [1.0, 2.0]):
        torch._foreach_addcmul(*([new(3), new(2)] for _ in range(3)), scalars)
        torch._foreach_addcdiv_(*([new(3), new(2)] for _ in range(3)), scalars)
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        parameters = [new(3).requires_grad_(), new(2).requires_grad_()]
        backward(parameters)
        optimizer(parameters, fused=True).step()
    torch._amp_foreach_non_finite_check_and_unscale_([new(3), new(2)], new(1) * 0, new(1))
    F.embedding(torch.tensor([2, 0], device=device), new(4, 3), max_norm=0.1)
    new(3).relu()
    new(3).log()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only OpInfos whose name holds one of these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sample", type=int, help="only this many OpInfos, chosen with a fixed seed")
    parser.add_argument("--calls", type=int, default=8, help="the calls of each op to try, for each OpInfo")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = json.loads(torch.ops.op_claims.rows())

    checker = Checker(options.device, sys.maxsize)
    with checker:
        run_other_calls(options.device)
    checker.calls_per_op = options.calls
    infos = [info for info in OPINFOS if not options.words or any(word in info.name for word in options.words)]
    for info in random.Random(0).sample(infos, len(infos) if options.sample is None else options.sample):
        for dtype in (torch.float32, torch.float16):
            if dtype in info.supported_dtypes(options.device):
                run_samples(checker, info, options.device, dtype)

    wrong = checker.wrong | set(check_names(rows))
    seen = set().union(*checker.tried.values())
    for row in rows:
        for argument in row["hidden_writes"] if row["name"] in seen else ():
            if (row["name"], argument) not in checker.written:
                wrong.add((row["name"], f"it never wrote {argument}"))
    for claim in CLAIMS:
        print(f"{len(checker.tried[claim]):4} ops: {claim.replace('_', ' ')}")
    for op, problem in sorted(wrong):
        print(f"wrong: {op}: {problem}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
