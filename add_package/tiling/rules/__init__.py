"""One module per family of ops. Each holds capture functions, and the rules they refer to."""

from add_package.tiling.rules import (  # noqa: F401
    along,
    convolution,
    dropout,
    joining,
    linear,
    normalization,
    pointwise,
    pooling,
    resampling,
    views,
)
