"""Checks the plugin in the real vLLM or SGLang, as far as the configuration that the workers would get.

    frameworks.py PYTHON vllm|sglang [PLUGIN_FOLDER]

Each case runs in a fresh PYTHON, for four NVIDIA GPUs in two bridged pairs. No GPU or model is needed.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "torch_dtype": "float32",
}

# Without a GPU vLLM finds no platform, and its CPU platform turns custom all-reduce off by itself.
VLLM = """
import sys, vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum
class FourGpus(Platform):
    _enum, device_type, device_name = PlatformEnum.OOT, "cpu", "example"
    use_custom_allreduce = classmethod(lambda cls: True)
    device_count = classmethod(lambda cls: 4)
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
    get_device_name = classmethod(lambda cls, device_id=0: "example")
vllm.platforms._current_platform = FourGpus()

def report(config):
    print("off:", config.parallel_config.disable_custom_all_reduce)
    sys.exit()

def serve():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    report(AsyncEngineArgs.from_cli_args(parser.parse_args(sys.argv[1:])).create_engine_config())

from vllm import LLM
from vllm.v1.engine.llm_engine import LLMEngine
LLMEngine.__init__ = lambda self, vllm_config, *args, **keywords: report(vllm_config)
"""

# SGLang publishes the arguments just before it starts its workers.
SGLANG = """
import os, pickle, sys
import sglang.srt.entrypoints.engine as engine
from sglang.srt.server_args import ServerArgs, prepare_server_args

def report(arguments, **keywords):
    in_worker = pickle.loads(pickle.dumps(arguments))
    in_worker.resolve_once()
    print("off:", in_worker.resolved_dict()["disable_custom_all_reduce"], flush=True)
    os._exit(0)

engine.publish = report
engine._set_envs_and_config = lambda arguments: None
Engine = engine.Engine

def launch(arguments):
    Engine._launch_subprocesses(arguments, None, None, None)

def serve():
    engine.load_plugins()
    launch(prepare_server_args(sys.argv[1:]))
"""

# A statement, its command line, and whether custom all-reduce must be off.
CASES = {
    "vllm": [
        ("os.environ.pop('GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE'); serve()", "--model . -tp 4", False),
        ("serve()", "--model . -tp 4", True),
        ("serve()", "--model . -tp 2 -pp 2", False),
        ("serve()", "--model . -tp 4 --no-disable-custom-all-reduce", False),
        ("serve()", "--model . -tp 4 --config keep.yaml", False),
        ("LLM('.', tensor_parallel_size=4)", "", True),
        ("LLM('.', tensor_parallel_size=4, disable_custom_all_reduce=False)", "", False),
    ],
    "sglang": [
        ("os.environ.pop('GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE'); serve()", "--model-path . --device cuda --tp 4", False),
        ("serve()", "--model-path . --device cuda --tp 4", True),
        ("serve()", "--model-path . --device cuda --tp 2", False),
        ("serve()", "--model-path . --device cuda --tp 2 --base-gpu-id 1", True),
        ("serve()", "--model-path . --device cuda --tp 4 --config keep.yaml", False),
        ("Engine(model_path='.', device='cuda', tp_size=4)", "", True),
        ("Engine(model_path='.', device='cuda', tp_size=4, disable_custom_all_reduce=False)", "", False),
        ("launch(ServerArgs(model_path='.', device='cuda', tp_size=4))", "", True),
    ],
}


def main(python, framework, plugin=Path(__file__).parents[2] / "preload/python"):
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        pairs = [[a // 2 == b // 2 for b in range(4)] for a in range(4)]
        Path(folder, "plan.json").write_text(json.dumps({"peer_access": pairs, "order_known": True, "visibility": {}}))
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        Path(folder, "keep.yaml").write_text("disable-custom-all-reduce: false\n")
        env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        env.update(GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE="1", GPUHOOK_PLAN=f"{folder}/plan.json")
        env.update(PYTHONPATH=os.path.abspath(plugin))
        for statement, flags, off in CASES[framework]:
            script = f"import os\n{VLLM if framework == 'vllm' else SGLANG}\n{statement}"
            command = [os.path.abspath(python), "-c", script, *flags.split()]
            ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
            logged = [line for line in ran.stderr.splitlines() if line.startswith("gpuhook:")]
            passed = f"off: {off}" in ran.stdout and len(logged) == int(off)
            print("PASS" if passed else "FAIL", f"off={off}", statement, flags, *logged, sep="  ", flush=True)
            if not passed:
                failures += 1
                print(ran.stdout[-1000:], ran.stderr[-3000:], flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
