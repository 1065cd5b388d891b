"""The commands that train and use models. The docstring of a `run_*` function is the command's help."""

import json
import os
import shlex
import sys
from argparse import Namespace

from vidprep.cli.training_output import format_comparison, format_evaluation, format_training_results
from vidprep.reporting import print_lines


def use_huge_pages() -> None:
    """Call this before importing torch, which reads the variable once. Page faults take a quarter of a CPU step."""
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def run_train(args: Namespace) -> None:
    """Train a model on a built dataset, or resume an interrupted run."""
    use_huge_pages()
    from vidprep.trainer.config import parse_overrides
    from vidprep.trainer.train import resolve_run_directory, train_model

    settings = parse_overrides(args.settings)
    results = train_model(args.config, args.data, output_directory=args.out, progress=True, **settings)
    if _is_primary_rank():
        run_directory = resolve_run_directory(args.out, args.config, results["data"]["protocol"])
        if "folds" in results:
            run_directory /= next(iter(results["folds"]))
        next_command = f"vidprep predict {shlex.quote(str(run_directory))} VIDEO"
        print_lines([*format_training_results(results), f"Next: {next_command}"])


def run_eval(args: Namespace) -> None:
    """Score a checkpoint on a split that it has not trained on."""
    use_huge_pages()
    from vidprep.trainer import evaluate_checkpoint

    results = evaluate_checkpoint(
        args.checkpoint,
        args.data,
        protocol=args.protocol,
        split=args.split,
        views=args.views,
        class_map=args.class_map,
        positive=args.positive,
        model=args.model,
        backend=args.backend,
        device=args.device,
        output_directory=args.out,
        progress=True,
    )
    if _is_primary_rank():
        print_lines(_format_json(results) if args.json else format_evaluation(results))


def run_compare(args: Namespace) -> None:
    """Tabulate finished runs, averaging the folds and seeds of matching configs."""
    from vidprep.trainer import compare_runs

    rows = compare_runs(args.runs)
    print_lines(_format_json(rows) if args.json else format_comparison(rows))


def _is_primary_rank() -> bool:
    """Under torchrun, every rank has the results, and only rank 0 prints them."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ["RANK"]) == 0


def _format_json(content: object) -> list[str]:
    return [json.dumps(content, allow_nan=False)]
