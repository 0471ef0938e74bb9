"""Values to bytes and back. Only `tensors` imports torch, and only `objects` unpickles."""
