"""`build --group-by`: a metadata column whose values keep clips in one split."""

from vidprep.builder.split_history import TransferredSplits
from vidprep.dataset import KnownClip
from vidprep.errors import UsageError
from vidprep.manifests import Listing, RandomSplit, SplitInputs, find_column_name


def resolve_group_column(requested_name: str | None, stored_name: str | None, clips: SplitInputs) -> str | None:
    """The column as the list spells it. An empty `requested_name` removes the stored one."""
    name = stored_name if requested_name is None else requested_name
    if not name:
        return None
    columns = sorted({column for metadata in clips.metadata.values() for column in metadata})
    try:
        return find_column_name(name, columns, "The list")
    except UsageError as error:
        if requested_name is None:
            advice = "The dataset is grouped by it. Restore that column, or add --group-by '' to stop grouping by it."
        elif str(name).casefold() == "group":
            advice = "A column named group always groups the clips, so omit --group-by."
        else:
            raise
        raise UsageError(f"{error} {advice}") from None


def describe_ungrouped_clips(column: str | None, clips: SplitInputs) -> list[str]:
    if column is None:
        return []
    clip_ids = clips.labels.keys() - clips.get_group_keys(column).keys()
    if not clip_ids:
        return []
    return [f"{len(clip_ids):,} clips, such as {min(clip_ids)}, have no {column}, so it does not group them."]


def discard_crossing_protocols(
    transferred: TransferredSplits, listing: Listing, clips: SplitInputs, column: str, overwrite: bool
) -> tuple[TransferredSplits, list[str]]:
    """Discard the recipe's random protocols that divide a group of a new `column`, with a message for each."""
    names = []
    for name, rule in listing.protocols.items():
        if isinstance(rule, RandomSplit) and name in transferred.protocols:
            group_splits = {
                (clips.groups[clip_id], split) for clip_id, split in transferred.protocols[name].splits.items()
            }
            if len(group_splits) > len({group for group, _ in group_splits}):
                names.append(name)
    if names and not overwrite:
        raise UsageError(
            f"The protocol {names[0]!r} has clips with the same {column} in two splits, and a build moves no clip. "
            f"Add --overwrite to draw it again, or add another protocol with `vidprep split DIR --group-by {column}`."
        )
    protocols = {name: protocol for name, protocol in transferred.protocols.items() if name not in names}
    absent_clips = [
        KnownClip(
            id=clip["id"],
            content=clip["content"],
            splits={name: split for name, split in clip["splits"].items() if name not in names},
        )
        for clip in transferred.absent_clips
    ]
    messages = [f"The protocol {name} was drawn again by {column}, so clips have changed splits." for name in names]
    return TransferredSplits(protocols, absent_clips), messages
