"""What runs inside the applications' processes."""
