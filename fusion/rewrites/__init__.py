"""Rewrites: named, tagged functions that give a replacement for a node, or a reason why not."""
