"""The recipes of the datasets that `vidprep build` supports, by name."""

from vidprep.manifests.recipes import (
    crowd,
    expanded,
    folder,
    hmdb51,
    hockey,
    kinetics,
    rlvs,
    rwf2000,
    scfd,
    sthv1,
    sthv2,
    ucf101,
)

RECIPES = {
    module.RECIPE.name: module.RECIPE
    for module in (kinetics, sthv1, sthv2, ucf101, hmdb51, hockey, crowd, rwf2000, scfd, rlvs, expanded, folder)
}
