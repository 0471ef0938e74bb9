"""What release 0.1.0 wrote and documented keeps working. See README.md."""
