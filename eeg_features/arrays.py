"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type BoolArray = NDArray[np.bool_]
type IntArray = NDArray[np.integer[Any]]
