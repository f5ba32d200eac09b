"""Steps for `Field(ops=[...])`, which crop, flip, resize and transpose a batch at a time.

Shapes and axes are those of one sample, and a shape covers its leading axes. In windows they begin after the axis of
time, and every row of a window is changed alike. Random steps run where the loader has `augment=True`. Otherwise, and
in `predict`, a random crop is the central one and nothing flips.

One object in two fields draws the same for both, so an image and its mask stay together:

>>> both = [ops.RandomCrop((4, 4)), ops.RandomFlip(axis=1)]
>>> image, mask = Field("raw", ops=both, dtype="float32"), Field("raw", ops=both, dtype="uint8")
>>> x, y = Loader("scan.h5", image, mask, layout="files", augment=True, num_workers=0).batch(0)
>>> x.shape, y.shape
((1, 4, 4), (1, 4, 4))
"""

from tensorgen.fields.op_classes import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize, Transpose

__all__ = ["CenterCrop", "RandomCrop", "RandomFlip", "RandomResizedCrop", "Resize", "Transpose"]
