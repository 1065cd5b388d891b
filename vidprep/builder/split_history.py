"""Keep each clip in its splits when it is renamed, relabelled, cut differently, or absent for a while.

A clip is recognised by its content: the hash of its source file, and the time range in its id if it is a cut.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vidprep.dataset import KnownClip
from vidprep.manifests import FIXED_KINDS, Protocol, get_cut_suffix

# Each build derives the protocols of other kinds again.
_CARRIED_KINDS = ("drawn", "fold", *FIXED_KINDS)
# What must be equal for a clip, given as its id and its content hash, to be a known one. They are tried in order.
_MATCH_KEYS: tuple[Callable[[str, str], tuple[str, str]], ...] = (
    lambda clip_id, content: (clip_id, content),
    lambda clip_id, content: (get_cut_suffix(clip_id), content),
    # A file that was encoded again has a new hash, but keeps its name.
    lambda clip_id, content: (clip_id, ""),
)


class TransferredSplits(NamedTuple):
    # The old protocols, with the ids that their clips have now.
    protocols: dict[str, Protocol]
    # The known clips that are not among the current ones. dataset.json keeps them until they return.
    absent_clips: list[KnownClip]


def transfer_splits(
    old_protocols: Mapping[str, Protocol],
    old_contents: Mapping[str, str],
    absent_clips: Sequence[KnownClip],
    contents: Mapping[str, str],
) -> TransferredSplits:
    """`old_contents` and `contents` give the content hash of each clip id, before and after this build."""
    carried = {name: protocol for name, protocol in old_protocols.items() if protocol.rule["kind"] in _CARRIED_KINDS}
    if not absent_clips and old_contents.items() <= contents.items():
        return TransferredSplits(carried, [])

    splits_by_id: dict[str, dict[str, str]] = {clip_id: {} for clip_id in old_contents}
    for name, protocol in carried.items():
        for clip_id, split in protocol.splits.items():
            splits_by_id.setdefault(clip_id, {})[name] = split
    missing_clips = []
    for clip in absent_clips:
        if old_contents.get(clip["id"]) == clip["content"]:  # It is stored, but has no label.
            splits_by_id[clip["id"]] = clip["splits"] | splits_by_id[clip["id"]]
        else:
            missing_clips.append(clip)
    known_clips = [
        KnownClip(id=clip_id, content=old_contents.get(clip_id, ""), splits=splits)
        for clip_id, splits in sorted(splits_by_id.items())
    ]
    matches, unmatched = match_clips([*known_clips, *missing_clips], contents)
    new_contents = {clip_id: content for clip_id, content in contents.items() if clip_id not in matches}

    protocols = {}
    for name, protocol in carried.items():
        splits = {clip_id: known["splits"][name] for clip_id, known in matches.items() if name in known["splits"]}
        if protocol.rule["kind"] not in FIXED_KINDS:
            splits = _inherit_video_splits(name, unmatched, new_contents) | splits
        rule = protocol.rule
        if "excluded" in rule:
            renamed_ids = (clip_id for clip_id, known in matches.items() if known["id"] in rule["excluded"])
            rule = rule | {"excluded": sorted({*rule["excluded"], *renamed_ids})}
        protocols[name] = Protocol(splits, rule)
    return TransferredSplits(protocols, [known for known in unmatched if known["splits"] and known["content"]])


def withhold_unlabelled_clips(
    transferred: TransferredSplits, unlabelled_contents: Mapping[str, str]
) -> TransferredSplits:
    """Take unlabelled clips out of their splits. Like absent clips, they get them back when they have a label again.

    An imported protocol keeps them in `val` and `test`, because a manifest may put them there to get predictions.
    """
    protocols = {}
    withheld_splits: dict[str, dict[str, str]] = defaultdict(dict)
    for name, protocol in transferred.protocols.items():
        splits = dict(protocol.splits)
        for clip_id in unlabelled_contents.keys() & splits.keys():
            if protocol.rule["kind"] != "imported" or splits[clip_id] == "train":
                withheld_splits[clip_id][name] = splits.pop(clip_id)
        protocols[name] = Protocol(splits, protocol.rule)
    withheld_clips = [
        KnownClip(id=clip_id, content=unlabelled_contents[clip_id], splits=splits)
        for clip_id, splits in sorted(withheld_splits.items())
    ]
    return TransferredSplits(protocols, [*transferred.absent_clips, *withheld_clips])


def match_clips(
    known_clips: Sequence[KnownClip], contents: Mapping[str, str]
) -> tuple[dict[str, KnownClip], list[KnownClip]]:
    """The known clip that each current id is, and the known clips that are left over."""
    matches: dict[str, KnownClip] = {}
    unmatched = dict(enumerate(known_clips))
    for get_key in _MATCH_KEYS:
        indices_by_key: dict[tuple[str, str], deque[int]] = defaultdict(deque)
        for index, known in unmatched.items():
            indices_by_key[get_key(known["id"], known["content"])].append(index)
        for clip_id in sorted(contents.keys() - matches.keys()):
            if indices := indices_by_key.get(get_key(clip_id, contents[clip_id])):
                matches[clip_id] = unmatched.pop(indices.popleft())
    return matches, list(unmatched.values())


def _inherit_video_splits(
    protocol_name: str, known_clips: Sequence[KnownClip], new_contents: Mapping[str, str]
) -> dict[str, str]:
    """A new cut of a known video takes the split of that video's earlier cuts."""
    split_by_content = {known["content"]: known["splits"].get(protocol_name) for known in known_clips}
    return {clip_id: split for clip_id, content in new_contents.items() if (split := split_by_content.get(content))}
