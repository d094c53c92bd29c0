"""Chooses a sparse pattern from queries and keys, and measures what a pattern keeps.

Everything works on any device and for grouped heads, and never holds a full score matrix.
"""

from attn_dispatch.patterns._recall import recall
from attn_dispatch.patterns._top_blocks import top_blocks
from attn_dispatch.patterns._windows import WindowRecalls, search_windows, window_recalls

__all__ = ["WindowRecalls", "recall", "search_windows", "top_blocks", "window_recalls"]
