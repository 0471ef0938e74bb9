"""Turns values into bytes and back. Only `tensors` imports torch, and only `pickling` unpickles.

packing      MessagePack, checked against declared types
signing      signs and checks records with the cluster key
blob         payloads that are named by their hash or at random, and travel in chunks
buffer_pool  large buffers, kept from one call to the next
compression  palettes and zlib, for tensors on a slow link
tensors      plain data with tensors in it, without pickle, for tiles
pickling     any Python object, for tasks and training
reducers     how tensors, arrays and exceptions are pickled
limits       the largest sizes that decoding accepts
"""
