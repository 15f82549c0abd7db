import msgspec


class ServerArgs(msgspec.Struct, dict=True):
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    nnodes: int = 1
    base_gpu_id: int = 0
    gpu_id_step: int = 1
    use_ray: bool = False
    enable_dp_attention: bool = False
    enable_deterministic_inference: bool = False
    disable_custom_all_reduce: bool = False

    def __post_init__(self):
        pass

    def resolve_once(self):
        self._resolution_finished = True

    def check_server_args(self):
        pass
