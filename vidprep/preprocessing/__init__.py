"""From a clip's encoded frames to a model's input, as NumPy arrays. The loaders and inference share it.

options           `PreprocessingOptions`; views has the choices for evaluation, and training_crops for training
plan              which frames and crops to take from one clip; sampling and crops have the arithmetic
render            decode, crop, resize and normalise them; antialiasing resizes by 2x or more
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
