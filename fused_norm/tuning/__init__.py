"""Times launch configs beside stock Inductor on the user's GPU, and keeps the results."""
