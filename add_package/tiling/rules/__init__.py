"""One module per family of ops. Each holds capture functions, and the rules they refer to.

convolution     plain and transposed convolution
dimwise         softmax, sums and other ops along some dimensions
dropout         dropout and its masks
linear          linear layers
normalization   BatchNorm, InstanceNorm, GroupNorm and PReLU
pointwise       activations, arithmetic and casts
pooling         pooling and unpooling
rearranging     views and concatenation
resampling      padding, interpolation and pixel shuffle
rolling         cyclic shifts
torch_calls     lets a rule repeat the user's own call on a part
"""

from add_package.tiling.rules import (  # noqa: F401
    convolution,
    dimwise,
    dropout,
    linear,
    normalization,
    pointwise,
    pooling,
    rearranging,
    resampling,
    rolling,
)
