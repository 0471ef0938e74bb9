"""The parts of `infer_into`, which computes from arrays to arrays that need not fit in memory.

context          computes the recorded graphs, and keeps large values out of memory
rehearsal        learns the result's shape without reading the source
checks           refuses arrays that are read-only or that overlap
outputs          pairs the arrays of `out` with the tensors that the model returns
axes             says which dimension of a tensor each axis of an array is
views            reads and writes regions of an array as if it were a tensor
casting          converts tiles to another dtype
blocks           divides an array into blocks of whole chunks
read_cache       decodes each block of a source once
write_buffer     encodes each block of an `out` once
scratch          temporary files, for values between runs and for blocks
"""
