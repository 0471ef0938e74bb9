"""One module per family of ops. Each holds capture functions, and the rules they refer to.

attention       scaled dot-product attention
convolution     plain and transposed convolution
dimwise         softmax, sums and other ops along some dimensions
dropout         dropout and its masks
indexing        slices, and lookups by constant positions
linear          linear layers
normalization   BatchNorm, InstanceNorm, GroupNorm and PReLU
pointwise       activations, arithmetic and casts
pooling         pooling and unpooling
products        matrix products and einsum
rearranging     views, repeats and concatenation
resampling      padding, interpolation and pixel shuffle
rolling         cyclic shifts
statistics      variances and vector norms
torch_calls     lets a rule repeat the user's own call on a part
"""

from add_package.tiling.rules import (  # noqa: F401
    attention,
    convolution,
    dimwise,
    dropout,
    indexing,
    linear,
    normalization,
    pointwise,
    pooling,
    products,
    rearranging,
    resampling,
    rolling,
    statistics,
)
