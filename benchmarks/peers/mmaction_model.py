"""MMAction2's own TSM. The tests compare logits with it too."""

import sys
import types


def create_recognizer(class_count, segments=8, depth=50):
    # Recognition needs neither package. The wheel's `localizers` is incomplete, and `multimodal` requires an old
    # version of `transformers`.
    for name in ("localizers", "multimodal"):
        sys.modules.setdefault(f"mmaction.models.{name}", types.ModuleType(name)).__all__ = []
    from mmaction.models import Recognizer2D
    from mmengine.logging import MMLogger
    from mmengine.registry import init_default_scope

    init_default_scope("mmaction")
    MMLogger.get_current_instance().setLevel("ERROR")
    model = Recognizer2D(
        backbone=dict(type="ResNetTSM", depth=depth, num_segments=segments, pretrained2d=False, norm_eval=False),
        cls_head=dict(
            type="TSMHead",
            num_classes=class_count,
            num_segments=segments,
            in_channels=2048 if depth > 34 else 512,
            dropout_ratio=0.5,
        ),
    )
    model.backbone.init_weights()
    return model


def compute_logits(model, video):
    return model.cls_head(model.backbone(video.flatten(0, 1)), video.shape[1])
