"""Format the summary of a dataset that the `build`, `info` and `split` commands print."""

from collections.abc import Iterator, Sequence

from vidprep.dataset import Description, format_content_mismatch, list_immutable_files
from vidprep.manifests import CLEAN_SUFFIX, RECIPES, UNLABELLED_NAME

_MAX_LISTED_ITEMS = 10


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def format_list(title: str, items: Sequence[str], overflow_hint: str = "") -> Iterator[str]:
    """Yield a title and the first few items, or nothing if there are none. `overflow_hint` follows "and N more"."""
    if items:
        yield f"{title} ({len(items):,}):"
        yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])
    if len(items) > _MAX_LISTED_ITEMS:
        yield f"  and {len(items) - _MAX_LISTED_ITEMS:,} more{overflow_hint}"


def _is_audited(description: Description) -> bool:
    recipe = RECIPES.get(description["dataset"])
    return recipe is None or recipe.audit


def format_summary(location: str, description: Description) -> Iterator[str]:
    """Yield the lines of the summary of the dataset at `location`, a path or a URL."""
    byte_count = sum(file["size"] for file in list_immutable_files(description))
    yield (
        f"{location}: {description['dataset']}, {description['clips']:,} clips, {description['frames']:,} frames, "
        f"{format_size(byte_count)} in {len(description['shards']):,} shards"
    )
    yield "Settings: " + ", ".join(f"{key.replace('_', '-')} {value}" for key, value in description["settings"].items())
    if "metadata" in description:
        yield f"Metadata columns: {', '.join(description['metadata']['columns'])}"
    if "group_by" in description:
        yield f"Grouped by: {description['group_by']}"

    yield ""
    yield from format_protocol_table(description, description["default_protocol"])
    if len(description["classes"]) == 1:
        yield "There is only one class. Each class needs a directory of its own, or its own label in the list."
    if other_protocols := [name for name in description["protocols"] if name != description["default_protocol"]]:
        yield "\nOther protocols:"
        yield from format_protocol_lines(description, other_protocols)

    if description["duplicates"]:
        pair_counts = ", ".join(f"{count:,} {kind}" for kind, count in description["duplicates"].items())
        yield f"\nPairs of clips that share footage: {pair_counts} (see duplicates.csv)."
    elif _is_audited(description):
        yield "\nNo clips share footage."
    if not _is_audited(description):
        yield "\nThe leak audit is off for this dataset, so only identical files were looked for."
    label_conflicts = [" and ".join(pair) for pair in description["label_conflicts"]]
    yield from format_list("Pairs that share footage but not their label", label_conflicts)
    yield from description["notes"]
    yield from map(format_content_mismatch, description.get("content_mismatches", []))
    left_out = [f"{item['name']}: {item['cause']}" for item in description["left_out"]]
    yield from format_list("Left out", left_out, ", all named in dataset.json")


def format_protocol_table(description: Description, protocol_name: str) -> Iterator[str]:
    """Yield a table of one protocol's clip counts by class and split, followed by any warnings."""
    protocol = description["protocols"][protocol_name]
    counts = protocol["counts"]
    yield f"Protocol {protocol_name} (fingerprint {protocol['fingerprint']}):"
    yield from _format_count_table(description["classes"], counts)

    for split, class_counts in counts.items():
        missing_classes = [class_name for class_name, count in class_counts.items() if not count]
        if len(missing_classes) == len(class_counts):
            yield f"The {split} split is empty: there are too few groups of clips to fill it."
        elif missing_classes and UNLABELLED_NAME not in class_counts:
            ellipsis = " ..." if len(missing_classes) > _MAX_LISTED_ITEMS else ""
            yield f"The {split} split has no clip of: {', '.join(missing_classes[:_MAX_LISTED_ITEMS])}{ellipsis}"
    group_by = protocol["rule"].get("group_by") or description.get("group_by")
    shared_column = f" or their {group_by}" if group_by else ""
    for split, leak_count in protocol["leaks"].items():
        yield (
            f"Leak: {leak_count:,} of its {sum(counts[split].values()):,} {split} clips share footage or a source "
            f"video{shared_column} with training clips. {protocol_name}{CLEAN_SUFFIX} drops those from training."
        )
    yield from format_list("In no split, since each would link two", protocol["linking"], ", all named in dataset.json")


def _format_count_table(classes: Sequence[str], counts: dict[str, dict[str, int]]) -> Iterator[str]:
    class_by_title = {f"{label} {class_name}": class_name for label, class_name in enumerate(classes)}
    if any(UNLABELLED_NAME in class_counts for class_counts in counts.values()):
        class_by_title[UNLABELLED_NAME] = UNLABELLED_NAME
    cells_by_title = {"": list(counts)}
    for title, class_name in class_by_title.items():
        cells_by_title[title] = [f"{class_counts.get(class_name, 0):,}" for class_counts in counts.values()]
    cells_by_title["all"] = [f"{sum(class_counts.values()):,}" for class_counts in counts.values()]
    title_width = max(map(len, cells_by_title))
    for title, cells in cells_by_title.items():
        yield f"  {title:<{title_width}}" + "".join(f"{cell:>9}" for cell in cells)


def format_protocol_lines(description: Description, protocol_names: Sequence[str]) -> Iterator[str]:
    """Yield one line for each protocol, with its fingerprint, split sizes and leaks."""
    name_width = max(map(len, protocol_names), default=0)
    for name in protocol_names:
        protocol = description["protocols"][name]
        sizes = ", ".join(f"{split} {sum(counts.values()):,}" for split, counts in protocol["counts"].items())
        leaks = "".join(f"; {count:,} {split} clips leak" for split, count in protocol["leaks"].items())
        yield f"  {name:<{name_width}}  {protocol['fingerprint']}  {sizes}{leaks}"
