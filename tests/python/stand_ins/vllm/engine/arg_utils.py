from __future__ import annotations

from dataclasses import dataclass

from plugin_loader import load


@dataclass
class EngineArgs:
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    nnodes: int = 1
    device_ids: list | None = None
    distributed_executor_backend: str | None = None
    disable_custom_all_reduce: bool = False

    def __post_init__(self):
        load("vllm.general_plugins")

    def create_engine_config(self):
        return self.disable_custom_all_reduce
