"""What `up`, `down`, `status`, `doctor` and `invite` do."""
