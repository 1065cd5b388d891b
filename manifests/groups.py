"""Group the clips that must be in the same split."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping


def normalize_group_key(text: str) -> str:
    """`North  gate` and `north gate` are one key, because a typing difference must not divide a group."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def group_by_key(key_by_id: Mapping[str, str | None]) -> list[list[str]]:
    """Return the sets of two or more ids that have the same key, each sorted."""
    ids_by_key = defaultdict(list)
    for clip_id in sorted(key_by_id):
        if key_by_id[clip_id] is not None:
            ids_by_key[key_by_id[clip_id]].append(clip_id)
    return [ids for ids in ids_by_key.values() if len(ids) > 1]


def merge_groups(ids: Iterable[str], links: Iterable[Iterable[str]]) -> dict[str, str]:
    """Map each id to its group, by union-find. The ids in each of `links` are in one group, named by its lowest id."""
    parents = {clip_id: clip_id for clip_id in ids}

    def find_root(clip_id: str) -> str:
        while parents[clip_id] != clip_id:
            parents[clip_id] = parents[parents[clip_id]]
            clip_id = parents[clip_id]
        return clip_id

    for linked_ids in links:
        roots = {find_root(clip_id) for clip_id in linked_ids}
        lowest_root = min(roots)
        for root in roots:
            parents[root] = lowest_root
    return {clip_id: find_root(clip_id) for clip_id in parents}
