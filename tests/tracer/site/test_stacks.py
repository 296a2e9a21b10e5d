import itertools

import torch
from support import marks_origin, only


def test_a_line_that_recursion_reaches_by_ever_new_paths_is_still_named(trace, device):
    def encode(x, branches):
        if not branches:
            return x.log()  # origin
        if branches[0]:
            return encode(x, branches[1:])
        return encode(x, branches[1:])

    weight = torch.ones(1, device=device, requires_grad=True)
    with trace() as result:
        for branches in itertools.product((True, False), repeat=9):
            encode(weight, branches)
        encode(-weight, (True,) * 10).backward()
    assert marks_origin(only(result))
    assert only(result).source.function == "encode"
    # The first paths have used up the line's room for whole stacks.
    assert len(only(result).raw["stack"]) == 1
