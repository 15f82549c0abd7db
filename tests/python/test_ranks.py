"""Custom all-reduce stays on only where every group of ranks is known to be a full mesh."""

import pytest

PAIR = ["LLM(tensor_parallel_size=2)", "Engine(tp_size=2)"]


@pytest.mark.parametrize(
    "call",
    [
        *PAIR,
        "LLM(tensor_parallel_size=2, pipeline_parallel_size=2)",
        "LLM(tensor_parallel_size=2, data_parallel_size=2, distributed_executor_backend='mp')",
        "Engine(tp_size=2, base_gpu_id=2)",
        "Engine(tp_size=2, dp_size=2)",
        "Engine(tp_size=2, pp_size=2)",
        "Engine(tp_size=2, dp_size=2, base_gpu_id=2, enable_dp_attention=True)",
    ],
)
def test_bridged_pairs_keep_it_on(container, call):
    assert not container.off(call)
    assert container.log == []


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("LLM(tensor_parallel_size=4)", "from GPU 0 to GPU 2"),
        ("LLM()", "no tensor-parallel size"),
        ("LLM(tensor_parallel_size=None)", "not a number"),
        ("LLM(tensor_parallel_size=2, data_parallel_size=3)", "from GPU 4 to GPU 5"),
        ("LLM(tensor_parallel_size=2, distributed_executor_backend='ray')", "Ray"),
        ("LLM(tensor_parallel_size=2, nnodes=2)", "nodes"),
        ("LLM(tensor_parallel_size=2, device_ids=[1, 2])", "device_ids"),
        ("Engine(tp_size=4)", "from GPU 0 to GPU 2"),
        ("Engine(tp_size=2, base_gpu_id=1)", "from GPU 1 to GPU 2"),
        ("Engine(tp_size=2, base_gpu_id=-2)", "from GPU -2"),
        ("Engine(tp_size=2, gpu_id_step=2)", "from GPU 0 to GPU 2"),
        ("Engine(tp_size=2, use_ray=True)", "Ray"),
        ("Engine(tp_size=2, nnodes=2)", "nodes"),
    ],
)
def test_other_ranks_turn_it_off_and_say_why(container, call, reason):
    assert container.off(call)
    [line] = container.log
    assert line.startswith("gpuhook: turned custom all-reduce off") and reason in line


def test_a_step_can_follow_the_bridges(container):
    container.link({0, 2}, {1, 3})
    assert not container.off("Engine(tp_size=2, gpu_id_step=2, base_gpu_id=1)")


@pytest.mark.parametrize("call", ["LLM(tensor_parallel_size=2, data_parallel_size=2)", "Engine(tp_size=2, pp_size=2)"])
@pytest.mark.parametrize("access", [False, None])
def test_every_group_counts_in_both_directions(container, call, access):
    container.plan["peer_access"][3][2] = access
    assert container.off(call)


@pytest.mark.parametrize("call", PAIR)
def test_an_ambiguous_order_turns_it_off(container, call):
    container.plan["order_known"] = False
    assert container.off(call)


@pytest.mark.parametrize(
    ("planned", "actual", "off"),
    [(None, "1,2", True), ("0,1", None, True), ("0,1", "1,2", True), ("0,1", "0,1", False)],
)
def test_visibility_must_be_as_planned(container, planned, actual, off):
    container.plan["visibility"] = {"CUDA_VISIBLE_DEVICES": planned} if planned else {}
    container.env.update({"CUDA_VISIBLE_DEVICES": actual} if actual else {})
    assert container.off(PAIR[0]) == off


def test_a_running_ray_turns_it_off(container):
    (container.folder / "ray.py").write_text("def is_initialized(): return True")
    assert container.run(f"import ray; from vllm import LLM; print({PAIR[0]}.off)") == "True"


@pytest.mark.parametrize("plan", ["", "{", "[]", '{"order_known": true, "peer_access": 7, "devices": 7}'])
def test_a_broken_plan_turns_it_off(container, plan):
    container.plan = plan
    assert container.off(PAIR[0])
    assert len(container.log) == 1


def test_a_worker_keeps_its_launchers_decision(container):
    script = """
import os, sglang
arguments = sglang.Engine(tp_size=2).arguments
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
arguments.resolve_once()
print(arguments.disable_custom_all_reduce, hasattr(arguments, "declared"))
"""
    assert container.run(script) == "False False"
