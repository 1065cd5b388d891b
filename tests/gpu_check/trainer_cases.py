"""Cases about the training step, batch norm over ranks, and scoring."""

import copy
import csv
import io
import json
import signal
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from vidprep.cli import main
from vidprep.trainer import create_model, load_checkpoint
from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.forward_batches import compute_probabilities
from vidprep.trainer.step import Stepper
from vidprep.trainer.torch_flags import enforce_float32

SMALL_SETTINGS = {"backbone": "resnet18", "segments": 4, "size": 64, "batch_size": 4}


def create_small_model(name="ptsm", dropout=0.5):
    torch.manual_seed(0)
    model = create_model(name, 3, pretrained=False, backbone="resnet18", dropout=dropout)
    torch.nn.init.normal_(model.head.weight, std=0.1)
    return model


def generate_batch(seed, device):
    generator = torch.Generator().manual_seed(seed)
    video = torch.randn(4, 4, 64, 64, 3, generator=generator).movedim(-1, 2)
    # Clips differ in brightness, so statistics over some of them differ from those over all.
    video += torch.arange(4.0).view(4, 1, 1, 1, 1)
    return video.to(device), torch.randint(3, (4,), generator=generator).to(device)


def flatten_state(model):
    return torch.cat([tensor.flatten().double().cpu() for tensor in model.state_dict().values() if tensor.ndim])


def measure_update_error(state, expected_state, initial_state):
    """The distance between two results of training, relative to the size of the update."""
    return float((state - expected_state).norm() / (expected_state - initial_state).norm())


def run_command(*arguments, expected_status=0):
    with redirect_stdout(io.StringIO()) as output:
        status = main(list(map(str, arguments)))
    assert status == expected_status, output.getvalue()
    return output.getvalue()


def check_compiled_step(environment):
    """A step from `torch.compile` is captured in a CUDA graph, and gives the eager step's loss"""
    environment.require_gpu()
    losses = []
    for is_compiled in (False, True):
        config = Config(**SMALL_SETTINGS, compile=is_compiled)
        stepper = Stepper(create_small_model(dropout=0), config, DistributedContext(environment.device))
        stepper.capture_cuda_graph()
        assert stepper.uses_cuda_graph
        batch = generate_batch(0, environment.device)
        losses.append([stepper.run_step(*batch, 1e-4)[0].item() for _ in range(3)])
    assert losses[0][2] < losses[0][0], losses
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.05, atol=0.05)


def check_commands(environment):
    """A run stops and resumes on another device, and `eval` and `predict` agree with its score"""
    data = environment.data_directory / "motions"
    command = ["train", "demo", "epochs=3", "size=32", "segments=4", "batch_size=8", "--data", data, "--out", "run"]
    run_step = Stepper.run_step

    def train_until_step(stop_step, device):
        steps = iter(range(1, stop_step + 1))

        def run_step_then_interrupt(*arguments):
            if next(steps) == stop_step:
                signal.raise_signal(signal.SIGINT)
            return run_step(*arguments)

        Stepper.run_step = run_step_then_interrupt
        run_command(*command, f"device={device}", expected_status=130)
        Stepper.run_step = run_step

    train_until_step(3, environment.device)
    train_until_step(2, "cpu")
    output = run_command(*command)
    assert "Resuming from step 5 of 12" in output, output
    assert f"Training on {environment.device}" in output, output
    expected_backend = environment.backends[-1] if environment.has_gpu else "cpu"
    assert f"Loading with the {expected_backend} backend because" in output, output

    def evaluate(backend):
        results = json.loads(
            run_command("eval", "run", "--data", data, "--backend", backend, "--json", "--out", backend)
        )
        assert results["backend"] == backend
        return Path(backend, "scores.csv").read_text()

    assert evaluate(expected_backend) == Path("run/test/scores.csv").read_text()
    for row in csv.DictReader(evaluate("cpu").splitlines()):
        video = environment.data_directory / f"motions-source/{row['id']}.mp4"
        (result,) = json.loads(run_command("predict", "run", video, "--views", "centre", "--json"))
        assert result["windows"][0]["scores"] == [float(row[f"p({name})"]) for name in result["classes"]], row


def check_divergence(environment):
    """A loss that is not finite stops the run at its step, and corrupts no checkpoint"""
    run_step = Stepper.run_step
    steps = iter(range(1, 100))

    def run_step_with_nan(stepper, video, labels, learning_rate):
        return run_step(stepper, video * torch.nan if next(steps) == 6 else video, labels, learning_rate)

    Stepper.run_step = run_step_with_nan
    data = environment.data_directory / "motions"
    run_command("train", "demo", "size=32", "batch_size=8", "--data", data, "--out", "run", expected_status=1)
    checkpoint = load_checkpoint("run/last.pt")
    assert checkpoint.resume["progress"]["step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint.state_dict.values())


def train_one_step(rank, rank_count, device, accumulate):
    config = Config(**SMALL_SETTINGS, precision="float32", accumulate=accumulate)
    stepper = Stepper(create_small_model(dropout=0), config, DistributedContext(device, rank, rank_count))
    stepper.set_train_mode()
    with enforce_float32(device):
        stepper.run_step(*(tensor.chunk(rank_count)[rank] for tensor in generate_batch(0, device)), 0.01)
    return flatten_state(stepper.model)


def train_one_of_two_ranks(rank, device):
    torch.set_num_threads(1)
    # NCCL refuses two ranks on one GPU, but gloo does not.
    dist.init_process_group("gloo", f"file://{Path('rendezvous').absolute()}", rank=rank, world_size=2)
    torch.save([train_one_step(rank, 2, device, accumulate) for accumulate in (1, 2)], f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def check_batch_norm_over_ranks(environment):
    """Two ranks give the weights and the batch norm statistics of one rank, also with accumulation"""
    torch.multiprocessing.spawn(train_one_of_two_ranks, (environment.device,), nprocs=2)
    initial_state = flatten_state(create_small_model())
    errors = [
        measure_update_error(state, train_one_step(0, 1, environment.device, accumulate), initial_state)
        for accumulate, state in enumerate(torch.load("rank0.pt"), 1)
    ]
    assert max(errors) < 1e-3, errors
    return f"relative error {max(errors):.0e}"


def check_captured_step(environment):
    """A step never waits for the GPU, and its CUDA graph gives the eager step's result, dropout included"""
    environment.require_gpu()
    errors = {}
    for name, settings in [
        ("ptsm", {"precision": "float32"}),
        ("ptsm", {"precision": "float16", "accumulate": 2}),
        ("tpenet", {"precision": "auto", "partial_bn": True}),
        ("tsm", {"precision": "float32", "mixup": 0.4, "label_smoothing": 0.1}),
    ]:
        initial_state = flatten_state(create_small_model(name))
        states = []
        for is_captured in (False, True):
            stepper = Stepper(
                create_small_model(name), Config(**SMALL_SETTINGS, **settings), DistributedContext(environment.device)
            )
            stepper.set_train_mode()
            if is_captured:
                stepper.capture_cuda_graph()
                assert stepper.uses_cuda_graph
                assert flatten_state(stepper.model).equal(initial_state)
            for step in range(8):
                batch = generate_batch(step, environment.device)
                torch.manual_seed(step)
                torch.cuda.set_sync_debug_mode("error" if step else "default")  # The first runs cuDNN's benchmark.
                stepper.run_step(*batch, 1e-4 * (step + 1))
                torch.cuda.set_sync_debug_mode("default")
            parameters = [parameter.contiguous() for parameter in stepper.model.parameters()]
            states.append(torch.nn.utils.parameters_to_vector(parameters))
        initial_parameters = torch.cat([parameter.flatten() for parameter in create_small_model(name).parameters()])
        errors[f"{name} {settings['precision']}"] = measure_update_error(
            states[1], states[0], initial_parameters.cuda()
        )
    assert all(error < 0.1 for error in errors.values()), errors
    return f"relative error {max(errors.values()):.0e}"


def check_capture_beside_a_loader(environment):
    """A user's own CUDA graph can be captured while a loader is prefetching"""
    environment.require_gpu()
    for backend in environment.backends:
        loader = environment.create_loader("frames", backend, dtype=torch.float32)
        for batch in loader:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = batch["video"]
                for _ in range(200):
                    result = -result
            graph.replay()
            assert result.equal(batch["video"]), backend


def check_scoring_precision(environment):
    """Scoring is in float32 although TF32 is enabled, and a clip's score does not depend on its neighbours"""
    device = environment.device
    model = create_small_model().eval()
    views = torch.cat([generate_batch(seed, "cpu")[0] for seed in range(20 if environment.has_gpu else 2)])
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(views[:8].double()).log_softmax(1).numpy()
        torch.set_float32_matmul_precision("high" if environment.has_gpu else "highest")
        default_error = abs(model.to(device)(views[:8].to(device)).log_softmax(1).cpu().numpy() - expected).max()

    def score_views(indices):
        return dict(compute_probabilities(model, ((index, views[index, None]) for index in indices), device))

    scores = score_views(range(len(views)))
    error = abs(np.log([scores[index] for index in range(8)]) - expected).max()
    assert error < 1e-5, error
    for indices in ([5], range(len(views) - 1, -1, -1)):
        assert all((row == scores[index]).all() for index, row in score_views(indices).items())
    return f"the error against float64 is {error:.0e}, and {default_error:.0e} without the guard"


def check_channels_last(environment):
    """A loader's batch enters the model with no copy, and every convolution gets channels-last input"""
    for name in ("ptsm", "tpenet"):
        model = create_small_model(name).to(environment.device)
        inputs = []
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_pre_hook(lambda _, arguments, inputs=inputs: inputs.append(arguments[0]))
        options = {"dtype": torch.bfloat16, "channels_last": True, "size": 64}
        video = next(iter(environment.create_loader("frames", environment.backends[-1], **options)))["video"]
        with torch.autocast(environment.device.type, torch.bfloat16):
            model(video)
        assert inputs[0].data_ptr() == video.data_ptr()
        assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in inputs), name
