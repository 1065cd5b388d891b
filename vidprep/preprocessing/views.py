"""The frames and crops that evaluation takes from each clip."""

from typing import Literal, NamedTuple

from vidprep.preprocessing.validation import validate_choice, validate_integer


class Views(NamedTuple):
    """The views of each clip for evaluation: `crops` spatial crops of each of `clips` sets of frames.

    A model's predictions are usually averaged over the views. Pass a `Views`, or the name of one in `VIEWS`, as a
    loader's `views`. They are ordered by crop, then by set of frames.

    Attributes:
        clips: The number of sets of frames. The first has the middle frame of each segment, and the second has its
            first frame. With `dense` or a loader's `stride`, each set is instead a run of frames, and any number of
            runs are spaced evenly over the clip.
        crops: 1 is the centre. 3 is both ends of the long axis, then the centre. 5 is the corners, then the centre.
            10 is those five, each followed by its mirror image. With `fit="whole"`, any number of crops are spaced
            evenly along the long axis.
        fit: How a frame is resized and cropped. For a `size` of 224, `"crop"` resizes the short side to 256 and crops
            224; `"full"` resizes the short side to 256 and crops 256; `"square"` resizes both sides to 256 and crops
            224; `"whole"` resizes the short side to 224 and crops 224; and `"stretch"` resizes both sides to 224, with
            no crop. For a non-square `size`, "the short side" is the one that makes the frame just cover the target.
        dense: Sample each set from a window of 64 consecutive frames, instead of one frame from each segment.
    """

    clips: int = 1
    crops: int = 1
    fit: Literal["crop", "full", "square", "whole", "stretch"] = "crop"
    dense: bool = False

    @property
    def has_flipped_crops(self) -> bool:
        """Whether half of the crops are mirror images."""
        return self.crops == 10 and self.fit != "whole"


VIEWS = {
    "centre": Views(),
    "3crop": Views(crops=3),
    "5crop": Views(crops=5),
    "10crop": Views(crops=10),
    "2clip": Views(clips=2),
    "accurate": Views(clips=2, crops=3, fit="full"),
    "dense": Views(clips=10, crops=3, fit="full", dense=True),
    "square": Views(fit="square"),
    "whole": Views(crops=2, fit="whole"),
    "stretch": Views(fit="stretch"),
}
_VIEW_ALIASES = {"center": "centre"}


def resolve_views(views: str | Views) -> Views:
    """`views`, validated, with a name resolved."""
    if not isinstance(views, Views):
        name = _VIEW_ALIASES.get(views, views) if isinstance(views, str) else views
        validate_choice("views", name, tuple(VIEWS))
        return VIEWS[name]
    validate_choice("views.fit", views.fit, ("crop", "full", "square", "whole", "stretch"))
    validate_integer("views.crops", views.crops, minimum=1)
    if views.fit == "stretch":
        validate_choice("views.crops", views.crops, (1,))
    elif views.fit != "whole":
        validate_choice("views.crops", views.crops, (1, 3, 5, 10))
    validate_integer("views.clips", views.clips, minimum=1)
    return views
