"""How a forward pass is computed: its attention kernel, its products, its positions and the resulting distribution."""
