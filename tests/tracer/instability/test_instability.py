"""A loss that leaves its course is explained, and one that is noisy by nature is left alone."""

import functools

import nanhound
import pytest
import torch
import trainings
from support import ROOT, ask, command, marks_origin, only, run_script

pytestmark = pytest.mark.also_watched


@pytest.fixture
def follow(trace):
    def run(training, *arguments, **options):
        with trace(**{"history_every": None, **options}) as result:
            training(*arguments)
        return result

    return run


def movers(finding):
    return [(movement["measure"], movement["module"]) for movement in finding.raw["instability"]["movements"]]


@pytest.mark.run_only
@pytest.mark.parametrize("training", trainings.NOISY)
def test_a_run_that_is_noisy_by_nature_gives_no_warning(tmp_path, device, training):
    with nanhound.watch(tmp_path) as result:
        training(device)
    assert not result.findings
    assert not result.run.coverage.unchecked
    assert sum(len(series["steps"]) for series in result.run.raw["history"] if series["measure"] == "loss") >= 300


@pytest.mark.parametrize("fused", [True, False])
def test_attention_logits_are_named_with_their_line(follow, device, fused):
    finding = only(follow(trainings.attention_saturates, device, fused))
    assert (finding.severity, finding.kind, finding.module) == ("warning", "instability", "mixer")
    assert movers(finding)[:2] == [("attention_logit", "mixer"), ("learning_rate", "")]
    assert marks_origin(finding)
    assert 110 < finding.step < 190


def test_drifting_logits_are_blamed_on_the_layer_that_gives_them(follow, device):
    finding = only(follow(trainings.logits_drift, device))
    assert movers(finding)[0] == ("logit_drift", "out")
    assert marks_origin(finding)


@pytest.mark.parametrize(
    "cured",
    [
        functools.partial(trainings.attention_saturates, peak=5e-3),
        functools.partial(trainings.logits_drift, push=0),
        functools.partial(trainings.target_in_wrong_units, factor=1),
    ],
)
def test_with_the_cause_removed_there_is_no_warning(tmp_path, device, cured):
    with nanhound.watch(tmp_path) as result:
        cured(device)
    assert not result.findings


def test_a_jump_of_the_rate_comes_first(follow, device):
    finding = only(follow(trainings.rate_jumps, device))
    first = finding.raw["instability"]["movements"][0]
    assert (first["measure"], first["step_before"], first["step_after"]) == ("learning_rate", 149, 150)
    assert (first["before"], first["after"]) == pytest.approx((5e-3, 0.15))
    assert marks_origin(finding)
    assert finding.step in (151, 152, 153)
    assert "no op of the step uses fp16, bf16 or fp8" in finding.report()


def test_a_run_that_ends_in_the_midst_of_a_spike_still_tells_of_it(follow, device):
    finding = only(follow(functools.partial(trainings.rate_jumps, steps=155), device))
    assert movers(finding)[0] == ("learning_rate", "")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_sample_behind_a_spike_is_named(follow, device, verb, accumulate):
    result = follow(trainings.target_in_wrong_units, device, 100, accumulate)
    finding = only(result)
    assert (finding.step, finding.raw["rows"], finding.raw["samples"]) == (138 // accumulate, [14], [2222])
    # Only `watch` still has the step when its loss is known.
    saved = finding.raw["instability"]["saved_step"]
    assert saved == finding.step if verb == "watch" else saved > finding.step
    comparison = nanhound.compare(result.path)
    assert (comparison.agrees, comparison.step) == (True, saved)


def test_a_batch_that_is_wrong_throughout_is_named_whole(follow, device):
    finding = only(follow(trainings.labels_shifted_in_one_batch, device))
    assert (finding.step, finding.raw["samples"]) == (120, list(range(7680, 7744)))
    assert not finding.raw["instability"]["or_by_update"]


def test_an_early_spike_is_told_though_it_hardly_tops_the_first_losses(follow, device):
    finding = only(follow(trainings.labels_shifted_in_one_batch, device, 64 * 85, 32))
    assert (finding.step, finding.raw["instability"]["by_batch"]) == (85, True)


def test_a_spike_in_the_last_step_is_not_said_to_have_lasted(follow, device):
    finding = only(follow(trainings.last_batch_in_wrong_units, device))
    assert "no finite loss came after it" in " ".join(finding.report().split())


def test_a_jump_that_an_update_may_have_made_is_not_put_down_to_the_batch_alone(follow, device):
    def lose_second_moments(optimizer):
        for state in optimizer.state.values():
            state["exp_avg_sq"].zero_()

    finding = only(follow(trainings.optimizer_goes_wrong, device, lose_second_moments))
    assert (finding.step, finding.raw["instability"]["or_by_update"]) == (181, True)
    assert "or else the update before it" in finding.report()


def test_weights_that_collapse_are_told_of_though_no_gradient_is_large(follow, device):
    def decay(optimizer):
        optimizer.param_groups[0]["weight_decay"] = 30

    finding = only(follow(trainings.optimizer_goes_wrong, device, decay))
    assert movers(finding)[0][0] == "update"
    assert 180 <= finding.step < 186


def test_a_compiled_model_has_its_sample_named_but_no_step_saved(follow, device):
    finding = only(follow(trainings.target_in_wrong_units, device, 100, 1, torch.compile))
    assert finding.raw["samples"] == [2222]
    assert "it calls a compiled graph" in finding.report()
    assert "nanhound compare --step 138 -- COMMAND" in finding.report()


@pytest.mark.parametrize("options", [{"tensors": False}, {"slice_bytes": 100}])
def test_the_step_is_saved_only_within_the_limits_on_tensors(follow, device, options):
    finding = only(follow(trainings.target_in_wrong_units, device, **options))
    assert finding.raw["slice"]["ops"] == 0
    assert finding.raw["instability"]["saved_step"] is None
    assert ("over --slice" in finding.report()) == ("slice_bytes" in options)


def test_the_report_of_a_nan_leads_with_the_divergence(follow, device):
    result = follow(trainings.warm_up_explodes, device)
    incident, divergence = result.findings
    assert (incident.kind, divergence.kind, incident.raw["divergence"]) == ("overflow", "instability", 1)
    assert command("show", result.path).stdout.startswith("nanhound: finding 1: warning: the loss left its course")


@pytest.mark.parametrize("verb", ["run", "watch"])
@pytest.mark.run_only
def test_the_command_leaves_the_program_alone_and_compares_the_step(tmp_path, verb):
    source = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import torch, trainings
        torch.manual_seed(0)
        trainings.rate_jumps("cpu", dtype=torch.bfloat16)
        print("done")
    """
    process, run = run_script(tmp_path, source, verb=verb)
    assert (process.returncode, process.stdout) == (0, "done\n")
    saved = only(run).raw["instability"]["saved_step"]
    assert f"not      precision: step {saved} agrees with fp32" in process.stderr
    assert ask("show", tmp_path / "out")["findings"][0]["instability"]["agrees_with_fp32"] is True


@pytest.mark.run_only
def test_two_ranks_give_one_finding_from_the_rank_with_the_sample(tmp_path):
    source = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import torch, torch.distributed as dist, trainings
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        factor = 100 if dist.get_rank() == 1 else 1
        trainings.target_in_wrong_units("cpu", factor, 1, torch.nn.parallel.DistributedDataParallel)
        dist.destroy_process_group()
    """
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    process, run = run_script(tmp_path, source, verb="watch", launcher=launcher)
    assert process.returncode == 0
    assert (only(run).rank, only(run).raw["samples"]) == (1, [2222])
    assert "agrees with fp32" in process.stderr
