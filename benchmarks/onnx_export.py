"""Exported models against torch float32: `python benchmarks/onnx_export.py`. It takes about 90 s on two cores.

The weights are random, which does not affect the speed. Each call scores one view, as `vidprep predict` does on a CPU.
Both libraries get the same number of threads. Set OMP_NUM_THREADS for fewer than the available cores.
"""

import argparse
import os
import time
from functools import partial

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the commands do. torch reads it at import.

import torch
from measure import measure_seconds, run_alternately

from vidprep.inference.onnx_file import INPUT_NAME
from vidprep.inference.onnx_model import count_threads, create_session, create_session_options
from vidprep.trainer.config import load_config
from vidprep.trainer.exporting.conversion import convert_network
from vidprep.trainer.exporting.quantization import quantize_model
from vidprep.trainer.exporting.shifts import add_convolution_shift, add_gather_shift, replace_shifts
from vidprep.trainer.exporting.unrolling import unroll_frames
from vidprep.trainer.exporting.verification import generate_test_views
from vidprep.trainer.forward_batches import run_forward_pass
from vidprep.trainer.models import create_model_from_config

CONFIG_NAMES = {"P-TSM ResNet-50 at 224": "ptsm-hockey-imagenet", "`cctv`": "cctv"}
# torch's threads spin for a while after a call, which would slow the next library's call.
PAUSE_SECONDS = 0.2


def create_runners(config_name):
    """For torch, ONNX float32 and ONNX int8, a function that scores one view."""
    config = load_config(config_name, [])
    input_spec = config.create_input_spec(["negative", "positive"])
    network = create_model_from_config(config, 2, pretrained=False).eval()
    views = generate_test_views(input_spec)[-1:]
    traced_graph = convert_network(network, input_spec)
    graphs = {
        "float32": replace_shifts(unroll_frames(traced_graph), add_gather_shift),
        "int8": quantize_model(replace_shifts(traced_graph, add_convolution_shift), views.numpy()),
    }
    runners = {"torch": partial(run_forward_pass, network, views, 1)}
    for name, graph in graphs.items():
        session = create_session(graph.SerializeToString(), create_session_options())
        runners[name] = partial(session.run, None, {INPUT_NAME: views.numpy()})
    return runners


def measure_milliseconds(run):
    """The second of two calls, so that the caches are warm."""
    time.sleep(PAUSE_SECONDS)
    run()
    return 1000 * measure_seconds(run), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(count_threads())
    print(f"Milliseconds for one view, the median of {args.rounds} rounds, on {count_threads()} threads.\n")
    print("| Model | torch float32 | ONNX float32 | ONNX int8 |\n| --- | --- | --- | --- |")
    for title, config_name in CONFIG_NAMES.items():
        benchmarks = {name: partial(measure_milliseconds, run) for name, run in create_runners(config_name).items()}
        baseline, *rows = run_alternately(benchmarks, args.rounds)
        cells = [f"{row.median:.0f} ({baseline.median / row.median:.2f}x)" for row in rows]
        print(f"| {title} | {baseline.median:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
