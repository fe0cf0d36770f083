"""Reads signatures and annotations without failing on names imported only for type checkers."""

import inspect
import sys
from functools import partial

if sys.version_info >= (3, 14):  # It evaluates annotations when they are read.
    from annotationlib import Format

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = partial(inspect.get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations
