"""The functions that users call: `distribute`, `explain`, `verify`, `infer_into` and `share`.

wrapper          `distribute`, and the module that it returns
in_place         distributes the calls of the model itself, for `inplace=True`
backends         refuses a TensorFlow model, and says how to load it on PyTorch
distribution     runs each call of a distributed model, plainly or under the recorder
local_cache      remembers the calls that stay on the master, so that they skip the recorder
new_sizes        estimates whether an input of a new size is worth recording and planning
explain          `explain`, which gives the plan and its forecast in words
explain_traffic  the lines of `explain` on the bytes that travel
verify           `verify`, which runs a model both ways
comparison       decides whether a tensor differs by more than rounding
model_state      restores a model after `explain` or `verify` has called it
generators       saves and restores the random generators, on every device
infer_into       `infer_into`, for arrays that do not fit in memory
arrays/          the parts of `infer_into`: axes, outputs, dtypes, chunks and temporary files
share            `share`, which lets a folder travel
joblib_backend   runs joblib's calls on the workers
"""
