"""Attention on a pack's prefix tree: `tiles` plans the work, `kernels` compute one tile, and `tiled` joins them."""
