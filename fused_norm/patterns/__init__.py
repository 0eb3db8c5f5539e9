"""Recognises what a part of a graph means. Nothing here changes a graph, or knows what is worth fusing."""
