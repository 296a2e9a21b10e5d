import subprocess
import sys

import pytest
from support import ROOT

TREE = {
    "proto/base/text.h": "#include <string>",
    "proto/io/reader.h": '#include "proto/base/text.h"\n#include "proto/trace.pb.h"',
    "tracer/ops/op_info.h": '#include <ATen/core/ivalue.h>\n#include "absl/types/span.h"',
    "tracer/tape/tape.h": '#include "tracer/ops/op_info.h"',
    "tracer/tape/tape.cc": '#include "tracer/tape/tape.h"',
    "tracer/tape/taint.h": '#include "tracer/tape/tape.h"',
    "tracer/tape/restore.h": '#include "tracer/tape/taint.h"',
    "tracer/hook/install.h": '#include "tracer/tape/tape.h"',
    "replay/main.cc": '#include "tracer/ops/op_info.h"',
    "tools/cli/main.cc": "#include <torch/headeronly/util/Half.h>",
    "tests/helper.h": "",
}


def check(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return subprocess.run([sys.executable, ROOT / "tools/check_layers.py", folder], capture_output=True, text=True)


def test_a_layered_tree_passes(tmp_path):
    assert check(tmp_path, TREE).returncode == 0


def test_an_empty_folder_does_not_pass(tmp_path):
    assert check(tmp_path, {}).returncode == 1


@pytest.mark.parametrize(
    ("source", "include", "message"),
    [
        ("tracer/tape/tape.cc", '"tracer/hook/install.h"', "tape.cc:1: includes tracer/hook/install.h, but"),
        ("tracer/tape/tape.cc", '"../hook/install.h"', "tracer/hook/ is not below tracer/tape/"),
        ("tracer/tape/tape.cc", '"tests/helper.h"', "tests/ is not below"),
        ("proto/base/text.cc", '"proto/trace.pb.h"', "proto/ is not below proto/base/"),
        ("tracer/tape/tape.cc", '"tracer/tape/restore.h"', "tracer/tape/tape -> tracer/tape/restore"),
        ("replay/main.cc", '"tracer/tape/tape.h"', "replay/ takes only"),
        ("tools/cli/main.cc", '"tracer/ops/op_info.h"', "tools/cli/ takes only"),
        ("proto/io/reader.cc", "<c10/util/Half.h>", "must not need LibTorch"),
        ("tracer/new/thing.cc", "<string>", "tracer/new/ has no place"),
    ],
)
def test_one_wrong_include_fails_and_is_named(tmp_path, source, include, message):
    result = check(tmp_path, {**TREE, source: f"#include {include}"})
    assert result.returncode == 1
    assert message in result.stdout
    assert result.stdout.count("\n") == 1
