"""The command `preview`. Its function's docstring is the command's help."""

import re
from argparse import Namespace

from vidprep.errors import UsageError
from vidprep.reporting import print_lines


def parse_size(text: str) -> tuple[int, int]:
    """`224` or `128x224`, as (height, width)."""
    match = re.fullmatch(r"\s*(?P<height>[1-9]\d*)\s*(?:[xX,]\s*(?P<width>[1-9]\d*)\s*)?", text)
    if not match:
        raise UsageError(f"{text!r} is not a size in pixels, such as 224, or 128x224 for height and width")
    return int(match["height"]), int(match["width"] or match["height"])


def run_preview(args: Namespace) -> None:
    """Write a contact sheet of clips as the loader gives them."""
    from vidprep.loaders import write_preview

    image_path = write_preview(
        args.dir,
        output_path=args.out,
        split=[name.strip() for name in args.split.split(",")],
        protocol=args.protocol,
        clips=args.clips,
        segments=args.segments,
        frames_per_segment=args.frames_per_segment,
        frame_gap_seconds=args.frame_gap_seconds,
        size=args.size,
        seed=args.seed,
        train=args.train,
        flip=args.flip,
        crop=args.crop,
        num_views=args.num_views,
        views=args.views,
    )
    print_lines([f"Wrote {image_path}"])
