"""The commands `build`, `info`, `verify`, `audit`, `split` and `merge`. A function's docstring is its help."""

import json
import os
import shlex
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

import vidprep
from vidprep import reporting  # Its names are imported on first use, which keeps `--help` quick.
from vidprep.errors import UsageError
from vidprep.manifests import SPLITS
from vidprep.reporting import print_lines
from vidprep.storage import strip_credentials

if TYPE_CHECKING:
    from vidprep.builder import SplitComparison


def run_build(args: Namespace) -> None:
    """Turn a dataset, as downloaded, into shards and split manifests."""
    start_time = time.perf_counter()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Otherwise its idle threads spin while the workers start.
    data = vidprep.build_dataset(
        args.dataset,
        args.sources,
        output_directory=args.out,
        annotations=args.annotations,
        manifest=args.manifest,
        clip_seconds=args.clip_seconds,
        background=args.background,
        seed=args.seed,
        classes=args.classes,
        group_by=args.group_by,
        allow_missing=args.allow_missing,
        overwrite=args.overwrite,
        short_side=args.short_side,
        fps=args.fps,
        quality=args.quality,
        store=args.store,
        decoder=args.decoder,
        workers=args.workers,
        ray=args.ray,
        progress=True,
    )
    print_build_result(data, time.perf_counter() - start_time)
    print_lines([f"Next: vidprep report {shlex.quote(str(data.location))}"])
    print_lines([f'      or, in Python, vidprep.loaders.ClipLoader({str(data.location)!r}, "train", batch_size=16)'])


def print_build_result(data: "vidprep.BuiltDataset", elapsed_seconds: float) -> None:
    report = data.build_report
    print_lines(reporting.format_summary(str(data.location), data.description))
    lines = [*reporting.format_list("Ignored files", report.ignored_files), *report.messages]
    lines += reporting.format_list("Renamed", report.renamed_clip_ids)
    lines += reporting.format_list("Relabelled", report.relabelled_clip_ids)
    lines += reporting.format_list("Dropped", report.dropped_clip_ids)
    lines += reporting.format_list("Moved to another split", report.moved_clip_ids)
    if report.replaced_clip_ids:
        lines.append(
            f"Replaced, as an older vidprep stored other frames or another rate ({len(report.replaced_clip_ids):,}):"
        )
        lines += [f"  {clip_id}" for clip_id in report.replaced_clip_ids]
    if report.has_changed_output:
        lines.append(
            f"Built from {', '.join(report.sources)} in {elapsed_seconds:.1f} s "
            f"({report.encoded_clip_count:,} clips encoded)."
        )
    else:
        lines.append("Already built: nothing to do.")
    print_lines(lines)


def run_info(args: Namespace) -> None:
    """Show a built dataset's classes, splits and settings."""
    description = vidprep.describe_dataset(args.dir)
    if args.json:
        print(json.dumps(description, indent=2))
    else:
        print_lines(reporting.format_summary(strip_credentials(args.dir), description))


def run_verify(args: Namespace) -> None:
    """Check every byte of a built dataset against its checksums."""
    result = vidprep.verify_dataset(args.dir, progress=True)
    print_lines(
        [f"{result.path} is intact: {result.clip_count:,} clips in {result.shard_count:,} shards.", *result.messages]
    )


def run_audit(args: Namespace) -> None:
    """Search a built dataset for shared footage again, with no split moved."""
    result = vidprep.audit_dataset(args.dir, progress=True)
    print_lines([*reporting.format_summary(strip_credentials(args.dir), result.description), *result.messages])


def run_split(args: Namespace) -> None:
    """Add a hold-out, folds, a training subset or your own manifest as a protocol, or compare two."""
    if args.compare:
        if any((args.test, args.val, args.folds, args.train_fraction, args.manifest, args.protocol, args.group_by)):
            raise UsageError("Give one of: --test and/or --val, --folds, --train-fraction, --import, --compare.")
        print_lines(_format_comparison(vidprep.compare_splits(args.dir, *args.compare)))
        return
    result = vidprep.split_dataset(
        args.dir,
        test=args.test,
        val=args.val,
        folds=args.folds,
        train_fraction=args.train_fraction,
        manifest=args.manifest,
        protocol=args.protocol,
        group_by=args.group_by,
        seed=args.seed,
        name=args.name,
        overwrite=args.overwrite,
        progress=True,
    )
    first_name = result.protocols[0]
    if len(result.protocols) > 1:
        print_lines(reporting.format_protocol_lines(result.description, result.protocols))
    else:
        print_lines(reporting.format_protocol_table(result.description, first_name))
    usage = f'Use it with ClipLoader({strip_credentials(args.dir)!r}, "train", protocol={first_name!r}).'
    print_lines([*result.messages, usage])


def run_merge(args: Namespace) -> None:
    """Join built datasets into a new one, without encoding them again."""
    data = vidprep.merge_datasets(
        args.dirs, output_directory=args.out, class_map=args.class_map, overwrite=args.overwrite, progress=True
    )
    print_lines(reporting.format_summary(str(data.location), data.description))
    print_lines([f"Next: vidprep report {shlex.quote(str(data.location))}"])


def _format_comparison(comparison: "SplitComparison") -> Iterator[str]:
    for protocol in (comparison.first, comparison.second):
        line = f"{protocol.name}: {len(protocol.splits):,} clips, fingerprint {protocol.fingerprint}"
        if protocol.unknown_clip_count:
            line += f" ({protocol.unknown_clip_count:,} not in this dataset)"
        if not protocol.contents:
            line += "; it records no content hashes, so only ids and splits are compared"
        yield line
    if changed_ids := comparison.changed_ids:
        yield f"They differ in content: {len(changed_ids):,} ids, such as {changed_ids[0]}, name other source files."
    if not comparison.differing_ids:
        yield "Only their ids and splits are equal." if changed_ids else "They are the same."
        return
    yield (
        f"They differ in {len(comparison.differing_ids):,} clips, such as {comparison.differing_ids[0]}. "
        f"Down: {comparison.first.name}; across: {comparison.second.name}."
    )
    splits = (*SPLITS, None)
    yield " " * 8 + "".join(f"{split or 'none':>9}" for split in splits)
    for first_split in splits:
        counts = (comparison.clip_counts[first_split, second_split] for second_split in splits)
        yield f"  {first_split or 'none':<6}" + "".join(f"{count:>9,}" for count in counts)
