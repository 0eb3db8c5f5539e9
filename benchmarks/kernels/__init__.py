"""Single sites, beside stock Inductor and the peers."""
