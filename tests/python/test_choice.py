"""The user wins."""

import pytest

ALL_FOUR = ["LLM(tensor_parallel_size=4)", "Engine(tp_size=4)"]


@pytest.mark.parametrize("call", ALL_FOUR)
@pytest.mark.parametrize("value", [None, "", "0"])
def test_nothing_happens_without_the_variable(container, call, value):
    del container.env["GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE"]
    container.env.update({} if value is None else {"GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE": value})
    assert not container.off(call)
    assert container.log == []


@pytest.mark.parametrize(
    ("flag", "off"),
    [
        ("--no-disable-custom-all-reduce", False),
        ("--no_disable_custom_all_reduce", False),
        ("--no-disable-custom", False),
        ("--enable-custom-all-reduce", False),
        ("--no-disable-log-stats", True),
        ("--", True),
    ],
)
def test_a_flag(container, flag, off):
    assert container.off(ALL_FOUR[0], "serve", flag) == off


@pytest.mark.parametrize(
    ("text", "off"),
    [
        ("port: 1\ndisable-custom-all-reduce: false\n", False),
        ("\ufeffdisable_custom_all_reduce: false\r\n", False),
        ('{"port": 1, "disable-custom-all-reduce": false}', False),
        ("# disable-custom-all-reduce: false\nport: 1\n", True),
    ],
)
@pytest.mark.parametrize("flags", [("--config", "my.yaml"), ("--config=my.yaml",)])
def test_a_configuration_file(container, text, off, flags):
    (container.folder / "my.yaml").write_text(text, encoding="utf-8")
    assert container.off(ALL_FOUR[0], *flags) == off


@pytest.mark.parametrize("call", ALL_FOUR)
@pytest.mark.parametrize("value", [False, True])
def test_a_keyword(container, call, value):
    assert container.off(call.replace(")", f", disable_custom_all_reduce={value})")) == value
    assert container.log == []


def test_a_keyword_counts_for_its_own_object_only(container):
    script = """
from vllm import EngineArgs
first = EngineArgs(tensor_parallel_size=4, disable_custom_all_reduce=False)
second = EngineArgs(tensor_parallel_size=4)
third = EngineArgs(tensor_parallel_size=4, disable_custom_all_reduce=False)
copy = EngineArgs(**dict(tensor_parallel_size=4, disable_custom_all_reduce=False))
print([arguments.create_engine_config() for arguments in (first, second, third, copy)])
"""
    assert container.run(script) == "[False, True, False, True]"


@pytest.mark.parametrize(("vendor", "off"), [("amd", False), ("nvidia", True)])
def test_deterministic_inference_on_rocm_needs_it(container, vendor, off):
    container.plan["devices"] = [{"vendor": vendor}] * 4
    assert container.off("Engine(tp_size=4, enable_deterministic_inference=True)") == off
