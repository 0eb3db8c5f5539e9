"""When the rules run, and how their ops reach generated code."""
